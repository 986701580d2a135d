"""A loaded pack, and the loop that serves requests from it: schedule, run, record."""

import operator
import threading
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from ktformats.errors import KtError
from ktformats.pack import TOKENIZER, Pack
from ktruntime.engine.constraint import Constraint
from ktruntime.engine.job import Job
from ktruntime.engine.pages import PageCache
from ktruntime.engine.request import Request, Update
from ktruntime.engine.scheduler import Scheduler
from ktruntime.options import EngineOptions
from ktruntime.step import PAGE
from ktruntime.text.defaults import configured_stop_ids, default_sampling, with_overrides
from ktruntime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch


class Engine:
    def __init__(self, pack: Pack, options: EngineOptions) -> None:
        from ktruntime.model import load_model  # imports torch

        self.pack = pack
        self._sampling = default_sampling(pack)
        self.model = model = load_model(pack, options)
        self.context = min(model.context, model.pages * PAGE)
        cache = PageCache(model.pages, options.prefix_cache)
        self.scheduler = Scheduler(cache, model.chunk_size, options.max_running_requests)
        self.prefilled = 0  # prompt tokens computed; whoever reports them resets it
        self._jobs: dict[int, Job] = {}
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self.model.close()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.pack)

    def logits(self, ids: Iterable[int]) -> "torch.Tensor":
        """Float32 logits for every position, as `[len(ids), vocab]`."""
        import torch

        request = Request(_as_list(ids), max_tokens=0, score_prompt="logits")
        request.check(self.pack.architecture.vocab, self.context)
        logits = torch.empty(len(request.prompt), self.pack.architecture.vocab, dtype=torch.float32)
        done = 0
        with self._lock, closing(self.stream(request)) as steps:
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
        """The new ids, with the stop id if one ended them. `sampling` takes Sampling's fields."""
        request = Request(
            _as_list(ids),
            None if max_tokens is None else operator.index(max_tokens),
            with_overrides(self._sampling, sampling),
            frozenset() if ignore_eos else self._stop_ids,
        )
        with self._lock, closing(self.stream(request)) as steps:
            updates = chain.from_iterable(steps)
            return [update.token for update in updates if update.token is not None]

    def stream(self, request: Request) -> Generator[list[Update], None, None]:
        """Runs one request alone, yielding after every step. Closing it frees the pages."""
        self.submit(request)
        try:
            while self.busy:
                updates = self.step()
                if updates and updates[-1].error:
                    raise KtError(updates[-1].error)
                yield updates
        finally:
            self.cancel(request.id)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, request: Request) -> None:
        if self._closed:
            raise KtError("This engine is closed. Load the pack again.")
        request.check(self.pack.architecture.vocab, self.context)
        grammar = request.grammar
        constraint = Constraint(self.tokenizer.for_grammars, grammar) if grammar else None
        self._jobs[request.id] = job = Job(request, self.context, constraint)
        self.scheduler.add(job.sequence)

    def cancel(self, id: int) -> None:
        if job := self._jobs.pop(id, None):
            self.scheduler.remove(job.sequence)

    def step(self) -> list[Update]:
        plan = self.scheduler.schedule()
        logits = self.model.step([segment for _, segment in plan]).logits.numpy()
        updates: list[Update] = []
        row = 0
        for sequence, segment in plan:
            job, end = self._jobs[sequence.id], segment.start + len(segment.tokens)
            self.prefilled += max(0, min(end, len(job.request.prompt)) - segment.start)
            self.scheduler.record(sequence, end)
            if segment.logits:
                updates += job.read(logits[row : row + segment.logits], end)
                row += segment.logits
                if updates[-1].finish:
                    self.cancel(sequence.id)
        return updates

    @cached_property
    def _stop_ids(self) -> frozenset[int]:
        has_tokenizer = TOKENIZER in self.pack.manifest.files
        return self.tokenizer.stop_ids if has_tokenizer else configured_stop_ids(self.pack)


def _as_list(ids: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in ids]
    except TypeError:
        raise KtError("Give the token ids as a flat list of whole numbers.") from None
