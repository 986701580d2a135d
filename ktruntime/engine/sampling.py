"""Picks tokens by Gumbel-max, with noise that depends only on seed, position and token id.

So an answer does not depend on its batch, and a drafted token can be checked by equality.
"""

import hashlib
import math
import secrets
import struct
from collections.abc import Iterable
from functools import cache

import numpy as np

from ktruntime.engine.request import Logprobs, Sampling
from ktruntime.model.step import NOISE_FACTORS, Draw

GREEDY_BELOW = 1e-5


@cache
def _all_ids(vocab: int) -> np.ndarray:
    return np.arange(vocab, dtype=np.uint32)


def _noise_keys(seed: int, position: int) -> tuple[int, ...]:
    digest = hashlib.blake2b(f"{seed:x} {position}".encode(), digest_size=12).digest()
    return struct.unpack("<3I", digest)


def _random_bits(seed: int, position: int, ids: np.ndarray) -> np.ndarray:
    """32 bits for each id: three keyed rounds of a multiply-and-shift hash."""
    bits = ids.astype(np.uint32)
    for key, factor in zip(_noise_keys(seed, position), NOISE_FACTORS):
        bits += key
        bits *= factor
        bits ^= bits >> 15
    return bits


def _gumbel_max(scores: np.ndarray, bits: np.ndarray) -> int:
    """The index of the largest score plus noise, where noise is -log(-log(1 - uniform))."""

    def noisy(index: np.ndarray | np.intp) -> np.ndarray:
        return scores[index] - np.log(-np.log1p((bits[index] + 0.5) / -(2.0**32)))

    # -log(uniform) bounds the noise from above and is cheap, so few tokens need the exact value.
    # All in place: each temporary of this size would cost more in page faults than in arithmetic.
    bound = bits.astype(np.float32)
    bound += 0.5
    np.subtract(scores, np.log(bound, out=bound), out=bound)
    to_beat = noisy(bound.argmax()) - math.log(2.0**32) - 1e-3
    rivals = np.flatnonzero(bound >= np.float32(to_beat))
    return int(rivals[noisy(rivals).argmax()])


def candidates(logits: np.ndarray, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """The ids that top-k, top-p and min-p leave, in that order, and their scaled logits."""
    ids, scores = _all_ids(len(logits)), logits - logits.max()
    scores *= 1 / sampling.temperature

    def keep(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kept = np.flatnonzero(mask)
        return ids[kept], scores[kept]

    if 0 < sampling.top_k < len(ids):
        rank = -int(sampling.top_k)
        ids, scores = keep(scores >= np.partition(scores, rank)[rank])
    if sampling.top_p < 1:
        weights = np.exp(scores)
        total = float(weights.sum())
        # Tokens this unlikely add up to less than what top-p drops, so they need no sorting.
        negligible = min(1.0, (1 - sampling.top_p) * total / len(ids))
        ranked = np.sort(weights[weights >= negligible])[::-1]
        last = np.searchsorted(ranked.cumsum(dtype=np.float64), sampling.top_p * total)
        ids, scores = keep(weights >= ranked[min(int(last), len(ranked) - 1)])
    if sampling.min_p > 0:
        ids, scores = keep(scores >= math.log(sampling.min_p))
    return ids, scores


class Tally:
    """Distinct ids and how often each was added, as arrays, so that a step loops over none."""

    def __init__(self, ids: Iterable[int] = ()) -> None:
        self._places = {id: place for place, id in enumerate(set(ids))}
        self.ids = np.fromiter(self._places, np.intp)
        self.counts = np.zeros(len(self.ids))

    def add(self, id: int) -> None:
        place = self._places.setdefault(id, len(self.ids))
        if place == len(self.ids):
            self.ids, self.counts = np.append(self.ids, id), np.append(self.counts, 0)
        self.counts[place] += 1


class Sampler:
    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self._sampling = sampling
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._seen = Tally(prompt) if sampling.repetition_penalty != 1 else None
        self._answer = Tally() if sampling.presence_penalty or sampling.frequency_penalty else None
        self._bias = None
        if bias := sampling.logit_bias:
            self._bias = np.fromiter(bias, np.intp), np.fromiter(bias.values(), float)

    def sample(self, logits: np.ndarray, position: int) -> int:
        """The token for that position. It counts towards the penalties of later ones."""
        token = self.peek(logits, position)
        for tally in filter(None, (self._seen, self._answer)):
            tally.add(token)
        return token

    def peek(self, logits: np.ndarray, position: int) -> int:
        """What `sample` would pick. It changes no penalty counts."""
        sampling, logits = self._sampling, self.adjusted(logits)
        if sampling.temperature < GREEDY_BELOW:
            return int(logits.argmax())
        ids, scores = candidates(logits, sampling)
        return int(ids[_gumbel_max(scores, _random_bits(self._seed, position, ids))])

    def draw(self, position: int) -> Draw | None:
        """The same choice as data, unless penalties or biases need the logits on the host."""
        if self._seen or self._answer or self._bias:
            return None
        rules = self._sampling
        temperature = 0 if rules.temperature < GREEDY_BELOW else rules.temperature
        keys = _noise_keys(self._seed, position)
        return Draw(temperature, int(rules.top_k), rules.top_p, rules.min_p, keys)

    def adjusted(self, logits: np.ndarray) -> np.ndarray:
        """The logits after penalties and biases. The model's own are left alone."""
        if not (self._seen or self._answer or self._bias):
            return logits
        rules, logits = self._sampling, logits.copy()
        if self._seen:
            seen, penalty = logits[self._seen.ids], rules.repetition_penalty
            logits[self._seen.ids] = np.where(seen > 0, seen / penalty, seen * penalty)
        if answer := self._answer:
            logits[answer.ids] -= rules.presence_penalty + rules.frequency_penalty * answer.counts
        if self._bias:
            ids, values = self._bias
            logits[ids] += values
        return logits


def logprobs(logits: np.ndarray, token: int, alternatives: int) -> Logprobs:
    """By the model's own distribution, before temperature, penalties and grammar."""
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    count = min(alternatives, len(logits))
    best = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    top = sorted(((id, float(shifted[id])) for id in best), key=lambda pair: (-pair[1], pair[0]))
    return Logprobs(float(shifted[token]), top)
