"""Kimi's tokenizer, from its list of ranks. The code that ships beside that list is never run."""

import base64
from typing import Any

from ktconvert.sources.bpe import RULES, bpe_json, byte_level_stages, merges_by_rank
from ktformats.errors import KtError, damaged

TIKTOKEN = "tiktoken.model"
RESERVED = 256  # ids for special tokens, after the ranks
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_LETTERS = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}


def tokenizer_json(model_file: str, tokenizer_config: dict[str, Any]) -> bytes:
    """Takes the contents of tiktoken.model and tokenizer_config.json."""
    tokens = _ranked_tokens(model_file)
    merges = merges_by_rank({token: rank for rank, token in enumerate(tokens)})
    reserved = range(len(tokens), len(tokens) + RESERVED)
    named = _named_tokens(tokenizer_config, reserved)
    added = {
        number: named.get(number, (f"<|reserved_token_{number}|>", True)) for number in reserved
    }
    tokens += [text for text, _ in added.values()]
    special = {number: flag for number, (_, flag) in added.items()}
    return bpe_json(tokens, merges, special, byte_level_stages(RULES["kimi-k2"]))


def _ranked_tokens(model_file: str) -> list[str]:
    lines = [line.split() for line in model_file.splitlines()]
    try:
        pairs = [(int(n), base64.b64decode(text, validate=True)) for text, n in filter(None, lines)]
    except ValueError:
        raise damaged(TIKTOKEN, "its lines are not all a token in base64 and a rank") from None
    pairs.sort()
    if [rank for rank, _ in pairs] != list(range(len(pairs))):
        raise damaged(TIKTOKEN, "its ranks do not count up from 0")
    if len({token for _, token in pairs if len(token) == 1}) < 256:
        raise damaged(TIKTOKEN, "some bytes have no token")
    return [token.decode("latin-1").translate(BYTE_LETTERS) for _, token in pairs]


def _named_tokens(config: dict[str, Any], reserved: range) -> dict[int, tuple[str, bool]]:
    try:
        named = {
            int(number): (str(token["content"]), bool(token.get("special", True)))
            for number, token in config["added_tokens_decoder"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise KtError(
            "tokenizer_config.json has no valid added_tokens_decoder, which names the special "
            "tokens. Restore the original file."
        ) from None
    if stray := [number for number in named if number not in reserved]:
        raise damaged(
            TIKTOKEN,
            f"it has {reserved.start:,} tokens, which does not fit the special token {stray[0]} "
            "of tokenizer_config.json",
        )
    return named
