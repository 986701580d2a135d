"""One request inside the engine: turns its rows of logits into updates."""

import math
from collections.abc import Iterator

import numpy as np

from ktformats.errors import KtError
from ktruntime.engine.constraint import Constraint, SchemaError
from ktruntime.engine.request import Finish, Request, Update
from ktruntime.engine.sampling import Sampler, logprobs
from ktruntime.engine.scheduler import Sequence
from ktruntime.model.step import Draw, Segment


class Job:
    def __init__(self, request: Request, context: int, constraint: Constraint | None) -> None:
        prompt = request.prompt
        self.sequence = Sequence(
            request.id, list(prompt), logits_from=0 if request.score_prompt else len(prompt) - 1
        )
        self.request = request
        self._constraint = constraint
        self._sampler = Sampler(request.sampling, prompt)
        wanted = context if request.max_tokens is None else request.max_tokens
        self._longest = min(context, len(prompt) + wanted)

    @property
    def room(self) -> int:
        """How many more tokens the answer may have."""
        return self._longest - len(self.sequence.tokens)

    def decodes(self, segment: Segment) -> bool:
        """Whether the segment is just the answer's latest token, with all before it recorded."""
        filled, last = self.sequence.table.filled, len(self.sequence.tokens) - 1
        return len(self.request.prompt) <= segment.start == filled == last

    def guess(self, logits: np.ndarray, ahead: int) -> int:
        """A draft, with the noise that the real token will get, so that they agree more often."""
        if not math.isfinite(logits.sum()):
            return self.sequence.tokens[-1]
        return self._sampler.peek(logits, len(self.sequence.tokens) + ahead)

    def draws(self, segment: Segment) -> list[Draw | None]:
        """One for each row of the segment's logits; None where the row itself is needed."""
        request, end = self.request, segment.start + len(segment.tokens)
        if self._constraint or request.score_prompt or request.logprobs is not None:
            return [None] * segment.logits
        return [self._sampler.draw(row + 1) for row in range(end - segment.logits, end)]

    def verify(self, rows: np.ndarray, draft: list[int]) -> list[Update]:
        """Samples as without drafts, and stops at the first token that differs from the draft."""
        updates: list[Update] = []
        for row, drafted in zip(rows, [*draft, None]):
            updates += self.read(row[None], len(self.sequence.tokens))
            if updates[-1].finish or updates[-1].token != drafted:
                break
        return updates

    def read(self, rows: np.ndarray, end: int) -> Iterator[Update]:
        """`rows` are the logits of the positions just before `end`, or the tokens drawn there."""
        request, sequence = self.request, self.sequence
        try:
            finite = rows.min() >= 0 if rows.ndim == 1 else math.isfinite(rows.sum())
            if request.score_prompt != "logits" and not finite:
                raise KtError(
                    "The model computed logits that are not finite. "
                    "Check the pack with `ktconvert verify`."
                )
            if request.score_prompt and end <= len(request.prompt):
                yield Update(request.id, sequence.cached, prompt_scores=self._scores(rows, end))
            if end == self._longest:
                yield Update(request.id, sequence.cached, finish="length")
            elif end == len(sequence.tokens):
                yield self._next_token(rows[-1])
        except KtError as error:
            yield Update.failure(request.id, error, isinstance(error, SchemaError))

    def _scores(self, rows: np.ndarray, end: int) -> object:
        request = self.request
        if request.score_prompt == "logits":
            return rows.copy()
        following = request.prompt[end - len(rows) + 1 : end + 1]
        return [logprobs(row, token, request.logprobs or 0) for row, token in zip(rows, following)]

    def _next_token(self, logits: np.ndarray) -> Update:
        request, tokens = self.request, self.sequence.tokens
        allowed = self._constraint.masked(logits) if self._constraint else logits
        token = self._sampler.sample(allowed, len(tokens)) if logits.ndim else int(logits)
        tokens.append(token)
        finish: Finish | None = None
        if token in request.stop_ids:
            finish = "stop"
        elif len(tokens) == self._longest:
            finish = "length"
        elif self._constraint:
            self._constraint.advance(token)
        scores = None if request.logprobs is None else logprobs(logits, token, request.logprobs)
        return Update(request.id, self.sequence.cached, token, scores, finish)
