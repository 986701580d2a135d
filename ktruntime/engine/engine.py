"""A loaded pack, and the loop that serves requests from it: schedule, run, record."""

import operator
import threading
import time
from collections.abc import Callable, Container, Generator, Iterable
from contextlib import closing
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from ktformats.errors import KtError
from ktformats.pack import TOKENIZER, Pack
from ktruntime.engine.constraint import Constraint
from ktruntime.engine.defaults import default_sampling, with_overrides
from ktruntime.engine.job import Job
from ktruntime.engine.pages import PageCache
from ktruntime.engine.request import Request, Update
from ktruntime.engine.scheduler import Scheduler
from ktruntime.options import EngineOptions
from ktruntime.speculation.speculator import Speculator
from ktruntime.step import PAGE, Segment, StepCancelled
from ktruntime.text.config import configured_stop_ids
from ktruntime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from ktruntime.model.runner import StepOutput


class Engine:
    def __init__(self, pack: Pack, options: EngineOptions) -> None:
        from ktruntime.model import load_model  # imports torch

        self.pack = pack
        self._sampling = default_sampling(pack)
        self.model = model = load_model(pack, options)
        self.context = min(model.context, model.pages * PAGE)
        cache = PageCache(model.pages, options.prefix_cache)
        usual = min(model.chunk_size, options.chunk_size)
        self.scheduler = Scheduler(cache, usual, options.max_running_requests)
        if model.threshold:
            self.scheduler.long_steps = range(model.threshold, model.chunk_size + 1)
        try:
            self.speculator = Speculator(model, self.scheduler, options)
        except KtError:
            model.close()
            raise
        # Asked during a card's long steps: the requests that are about to be cancelled.
        self.abandoned: Callable[[], Container[int]] = tuple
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
            self.speculator.forget(job)

    def step(self) -> list[Update]:
        plan = {self._jobs[sequence.id]: segment for sequence, segment in self.scheduler.schedule()}
        began, speculator = time.perf_counter(), self.speculator
        decoding = all(len(s.tokens) == s.logits == 1 and j.answering for j, s in plan.items())
        drafts = speculator.draft(list(plan)) if decoding else {}
        for job, draft in drafts.items():
            tokens, table = [*plan[job].tokens, *draft], job.sequence.table
            plan[job] = Segment(tokens, table.filled, table.pages, len(tokens))
        self.model.interrupted = lambda: self._mostly_abandoned(plan)
        try:
            output = self._run(plan)
        except StepCancelled:
            return []
        if decoding:
            speculator.timed(len(plan), sum(map(len, drafts.values())), time.perf_counter() - began)

        updates: list[Update] = []
        done, logits = [], output.logits.numpy()
        for job, segment in plan.items():
            rows, logits = logits[: segment.logits], logits[segment.logits :]
            end = segment.start + len(segment.tokens)
            self.prefilled += max(0, min(end, len(job.request.prompt)) - segment.start)
            if job in drafts:
                updates += (news := job.verify(rows, drafts[job]))
                end = segment.start + len(news)
                speculator.drafted += len(drafts[job])
                speculator.accepted += len(news) - 1
            elif segment.logits:
                updates += job.read(rows, end)
            done.append((job, segment, end))
        if speculator.mtp:  # before the pages are published
            speculator.mtp.follow(done, output.hidden)
        for job, _, end in done:
            self.scheduler.record(job.sequence, end)
        for update in updates:
            if update.finish:
                self.cancel(update.id)
        return updates

    def _run(self, plan: dict[Job, Segment]) -> "StepOutput":
        """A card samples by itself, unless some request needs its logits."""
        segments = list(plan.values())
        if sample := self.model.sampling_step:
            draws = [draw for job, segment in plan.items() for draw in job.draws(segment)]
            if draws and all(draws):
                return sample(segments, list(filter(None, draws)))
        return self.model.step(segments)

    def _mostly_abandoned(self, plan: dict[Job, Segment]) -> bool:
        """Cancelling a step also discards the others' share of it."""
        ids, sizes = self.abandoned(), {j.request.id: len(s.tokens) for j, s in plan.items()}
        return 2 * sum(size for id, size in sizes.items() if id in ids) >= sum(sizes.values())

    @cached_property
    def _stop_ids(self) -> frozenset[int]:
        has_tokenizer = TOKENIZER in self.pack.manifest.files
        return self.tokenizer.stop_ids if has_tokenizer else configured_stop_ids(self.pack)


def _as_list(ids: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in ids]
    except TypeError:
        raise KtError("Give the token ids as a flat list of whole numbers.") from None
