"""What `ktruntime.load` returns. Its names without an underscore are public, and must stay."""

import operator
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from ktformats.errors import KtError
from ktformats.pack.reader import TOKENIZER, Pack
from ktruntime.config.options import EngineOptions
from ktruntime.engine.defaults import default_sampling, with_overrides
from ktruntime.engine.engine import Engine
from ktruntime.engine.request import Request, check_ids
from ktruntime.text.config import configured_stop_ids
from ktruntime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch


class PackTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """`add_special_tokens` adds what the model expects around a text, such as a BOS token."""
        if not isinstance(text, str):
            raise KtError(f"Give the text as one string, not as {type(text).__name__}.")
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are kept."""
        tokenizer, listed = self._tokenizer, _as_list(ids)
        check_ids("The list", listed, max(tokenizer.vocab, tokenizer.backend.get_vocab_size()))
        return tokenizer.decode(listed)


class LoadedPack(AbstractContextManager["LoadedPack"]):
    """Calls from several threads take turns."""

    def __init__(self, pack: Pack, options: EngineOptions) -> None:
        self._sampling = default_sampling(pack)
        self._engine = Engine(pack, options)
        self._lock = threading.Lock()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model's memory and threads."""
        with self._lock:
            self._engine.close()

    @property
    def tokenizer(self) -> PackTokenizer:
        return PackTokenizer(self._engine.tokenizer)

    def logits(self, ids: Iterable[int]) -> "torch.Tensor":
        """Float32 logits for every position, as `[len(ids), vocab]`."""
        import torch

        engine, vocab = self._engine, self._engine.pack.architecture.vocab
        request = Request(_as_list(ids), max_tokens=0, score_prompt="logits")
        request.check(vocab, engine.context)
        logits, done = torch.empty(len(request.prompt), vocab, dtype=torch.float32), 0
        with self._lock, closing(engine.stream(request)) as steps:
            for update in chain.from_iterable(steps):
                if (rows := update.prompt_scores) is not None:
                    logits.numpy()[done : done + len(rows)] = rows
                    done += len(rows)
        return logits

    def generate(
        self,
        ids: Iterable[int],
        max_tokens: int | None = None,
        *,
        ignore_eos: bool = False,
        **sampling: Any,
    ) -> list[int]:
        """The new ids, with the stop id if one ended them.

        `sampling` takes temperature, top_p, top_k, min_p, repetition_penalty, presence_penalty,
        frequency_penalty, logit_bias and seed. What it leaves out comes from the pack.
        """
        request = Request(
            _as_list(ids),
            max_tokens,
            with_overrides(self._sampling, sampling),
            frozenset() if ignore_eos else self._stop_ids,
        )
        with self._lock, closing(self._engine.stream(request)) as steps:
            updates = chain.from_iterable(steps)
            return [update.token for update in updates if update.token is not None]

    @cached_property
    def _stop_ids(self) -> frozenset[int]:
        engine = self._engine
        has_tokenizer = TOKENIZER in engine.pack.manifest.files
        return engine.tokenizer.stop_ids if has_tokenizer else configured_stop_ids(engine.pack)


def _as_list(ids: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in ids]
    except TypeError:
        raise KtError("Give the token ids as a flat list of whole numbers.") from None
