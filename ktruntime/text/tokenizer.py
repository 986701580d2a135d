"""The pack's tokenizer, through the `tokenizers` library."""

import codecs
import re
from collections.abc import Sequence
from functools import cached_property

import tokenizers
from llguidance import LLTokenizer

from ktformats.errors import KtError
from ktformats.pack.reader import TOKENIZER, TOKENIZER_CONFIG, Pack
from ktformats.text import decode_text
from ktformats.tokenizer import parse_tokenizer
from ktruntime.common.errors import ContextExceededError
from ktruntime.text.config import configured_stop_ids, read_config
from ktruntime.text.control_tokens import MARK, any_of
from ktruntime.text.dialects import DIALECTS

# These end a turn wherever a vocabulary has them, though some configs leave them out.
TURN_ENDS = (
    "<|im_end|>",
    "<|endoftext|>",
    "[EOS]",
    "<|user|>",
    "<|observation|>",
    "[e~[",
    "<turn|>",
    "<|tool_response>",
)
# Many control tokens are not flagged as special, such as <think> and DeepSeek's roles.
MARKUP = re.compile(r"[<\[\]|｜].+[>\[\]|｜]")
USUAL_TOKEN_BYTES = 4
SLICE = 1 << 14  # characters

# Byte-level BPE writes printable bytes as themselves, and the others as characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, pack: Pack) -> None:
        data = pack.small_file(TOKENIZER)
        if data is None:
            raise KtError(
                f"The pack {pack.folder} has no {TOKENIZER}, so it works only on token ids, from "
                "Python. Add the tokenizer to the checkpoint and convert it again."
            )
        self.backend = parse_tokenizer(decode_text(data, TOKENIZER), pack.folder / TOKENIZER)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocab = pack.architecture.vocab
        self.config = read_config(pack, TOKENIZER_CONFIG)
        self.named_tokens: dict[str, str] = {
            name: text
            for name, value in self.config.items()
            if name.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special: dict[int, str] = {
            id: token.content for id, token in added.items() if token.special
        }
        self.stop_ids = self._stop_ids(configured_stop_ids(pack))
        self.control = frozenset(
            text
            for text, id in self.added.items()
            if id in self.special or id in self.stop_ids or MARKUP.fullmatch(text)
        )

    def encode(
        self, text: str, add_special_tokens: bool = False, context: int | None = None
    ) -> list[int]:
        """The text of a control token becomes that token."""
        self._refuse_early(text, self.backend, context)
        ids = self._ids(text, self.backend, add_special_tokens)
        bos = self._named_id("bos_token") if self.config.get("add_bos_token") else None
        return [bos, *ids] if add_special_tokens and bos is not None and ids[:1] != [bos] else ids

    def encode_prompt(self, marked: str, context: int | None = None) -> list[int]:
        """Only a marked control token becomes that token. The others are spelled out as text."""
        backend, original = self._for_prompts
        text = re.sub(f"{MARK}(?!{any_of(self.control)})", "", marked)
        self._refuse_early(text, backend, context)
        return [original.get(id, id) for id in self._ids(text, backend)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def token_bytes(self, id: int) -> bytes:
        """What one token adds to a text. It may be part of a character."""
        piece = self.backend.id_to_token(id) or ""
        if piece in self.added:
            return piece.encode()
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes([int(piece[3:5], 16)])
        return self.decode([id, id])[len(self.decode([id])) :].encode()  # with its leading space

    @cached_property
    def for_grammars(self) -> LLTokenizer:
        size = max(self.vocab, self.backend.get_vocab_size())
        try:
            return LLTokenizer(self.backend.to_str(), size, sorted(self.stop_ids) or None)
        except ValueError as error:
            raise KtError(f"This tokenizer does not support structured output: {error}.") from None

    @cached_property
    def atoms(self) -> dict[str, int]:
        """The tokens that llguidance treats as special, so that a grammar must name them by id."""
        special = self.for_grammars.is_special_token
        return {text: id for text, id in self.added.items() if special(id)}

    @cached_property
    def _byte_level(self) -> bool:
        return "ByteLevel" in str(self.backend.decoder)

    @cached_property
    def _for_prompts(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy that matches control tokens only when marked, and a map from its ids to ours."""
        copy = tokenizers.Tokenizer(self.backend.model)  # shared, not copied
        copy.normalizer, copy.pre_tokenizer = self.backend.normalizer, self.backend.pre_tokenizer
        added = {
            id: tokenizers.AddedToken(
                MARK + token.content if token.content in self.control else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id, token in self.backend.get_added_tokens_decoder().items()
        }
        # New ids begin at the number of the model's tokens, so gaps in its ids must be filled.
        ids = copy.get_vocab().values()
        copy.add_tokens([f"{MARK}_{gap}" for gap in range(max(ids, default=0) + 1 - len(ids))])
        copy.add_tokens(list(added.values()))
        new = {token.content: id for id, token in copy.get_added_tokens_decoder().items()}
        return copy, {new[token.content]: id for id, token in added.items()}

    def _ids(self, text: str, backend: tokenizers.Tokenizer, special: bool = False) -> list[int]:
        """Unlike the library's `encode`, this releases the GIL."""
        return backend.encode_batch_fast([text], add_special_tokens=special)[0].ids

    def _refuse_early(self, text: str, backend: tokenizers.Tokenizer, context: int | None) -> None:
        """Tokenizing a huge text takes seconds and gigabytes, so it is first counted in slices.

        Slicing may add some tokens, so it is refused only at twice the context.
        """
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise KtError("The text is not valid Unicode. Send it as UTF-8.") from None
        if not context or size <= max(SLICE, USUAL_TOKEN_BYTES * context):
            return
        count = 0
        for start in range(0, len(text), SLICE):
            count += len(self._ids(text[start : start + SLICE], backend))
            if count > 2 * context and (read := start + SLICE) < len(text):
                raise ContextExceededError(context, f"about {count * len(text) // read}")

    def _stop_ids(self, configured: frozenset[int]) -> frozenset[int]:
        ends = {*configured, self._named_id("eos_token"), *map(self.added.get, TURN_ENDS)}
        for headers in (dialect.headers for dialect in DIALECTS):
            if headers and self.added.keys() >= set(headers.tokens):
                ends |= {self.added[text] for text in headers.turn_ends}
                ends.discard(self.added[headers.end])  # the answer comes after the first of these
        return frozenset(id for id in ends if id is not None and id < self.vocab)

    def _named_id(self, name: str) -> int | None:
        text = self.named_tokens.get(name)
        return self.backend.token_to_id(text) if text else None


class Detokenizer:
    """Gives text token by token, and only whole characters: one that is cut never appears."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        """`before` is text to continue, which may end inside a character."""
        self._tokenizer, self._at_start = tokenizer, not before
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._decode(b"".join(map(tokenizer.token_bytes, before[-3:])))

    def add(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        if self._at_start and not self._tokenizer.decode([token]).startswith(" "):
            data = data.removeprefix(b" ")  # SentencePiece puts one in front of every text
        self._at_start = False
        return self._decode(data)
