"""Samples on the GPU, with the host sampler's rules and noise, so that no logits come back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ktruntime.backends.cuda.device import CudaDevice, counting
from ktruntime.model.step import NOISE_FACTORS, Draw

LOW_WORD = 0xFFFFFFFF


def draw_tokens(device: CudaDevice, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """A token for each row, or -1 where its logits are not finite."""

    def column(values: list[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return device.upload(torch.tensor(values, dtype=dtype)[:, None])

    scores, vocab = logits - logits.amax(1, keepdim=True), logits.shape[1]
    if any(draw.temperature for draw in draws):
        scores = scores * column([1 / (draw.temperature or 1) for draw in draws])
        floor = column([math.log(draw.min_p) if draw.min_p else -math.inf for draw in draws])
        top_k = [draw.top_k if 0 < draw.top_k < vocab else vocab for draw in draws]
        if min(top_k) < vocab or any(draw.top_p < 1 for draw in draws):
            top_p = column([draw.top_p for draw in draws], torch.float64)
            floor = floor.maximum(_lowest_kept(scores, column([*top_k], torch.int64), top_p))
        keys = device.upload(torch.tensor([draw.keys for draw in draws]))
        noise = _gumbel_noise(keys, vocab) * column([draw.temperature > 0 for draw in draws])
        scores = scores.masked_fill(scores < floor, -math.inf) + noise
    return scores.argmax(1).masked_fill(~logits.sum(1).isfinite(), -1)


def _lowest_kept(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ranked = scores.sort(1, descending=True).values
    kth = ranked.gather(1, top_k - 1)
    mass = ranked.exp().masked_fill(ranked < kth, 0).double().cumsum(1)
    last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=scores.shape[1] - 1)
    return torch.where(top_p < 1, ranked.gather(1, last), kth)


def _gumbel_noise(keys: Tensor, vocab: int) -> Tensor:
    bits = counting(vocab, keys)
    for turn, factor in enumerate(NOISE_FACTORS):
        # As a signed word the factor gives the same low bits, and the product cannot overflow.
        bits = ((bits + keys[:, turn, None]) & LOW_WORD) * (factor - (1 << 32)) & LOW_WORD
        bits = bits ^ (bits >> 15)
    return -(-((bits.double() + 0.5) / -(2.0**32)).log1p()).log()
