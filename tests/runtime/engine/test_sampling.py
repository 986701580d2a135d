from functools import lru_cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ktruntime.engine.request import Budget, Sampling, Withheld
from ktruntime.engine.sampling import Sampler, candidates, logprobs

LOGITS = np.random.default_rng(0).standard_normal(40).astype(np.float32)
DRAWS = 12_000


def chi_square_p(counts, probabilities):
    expected = probabilities.ravel() * counts.sum()
    statistic = ((counts.ravel() - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(*torch.tensor([len(expected) - 1, statistic]) / 2).item()


def softmax(logits):
    return torch.tensor(logits).double().softmax(0).numpy()


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(varied):
    pairs = [(n, 7) if varied == "seed" else (7, n) for n in range(DRAWS)]
    sampler = lru_cache(1)(lambda seed: Sampler(Sampling(0.8, seed=seed), []))
    draws = [sampler(seed).pick(LOGITS, at) for seed, at in pairs]
    counts = np.bincount(draws, minlength=len(LOGITS))
    assert chi_square_p(counts, softmax(LOGITS / 0.8)) > 0.001
    assert chi_square_p(counts, softmax(LOGITS / 0.9)) < 1e-6


def test_neighbouring_positions_are_independent():
    sampler, probabilities = Sampler(Sampling(seed=3), []), softmax(LOGITS[:5])
    draws = np.array([sampler.pick(LOGITS[:5], at) for at in range(DRAWS)])
    counts = np.bincount(draws[0::2] * 5 + draws[1::2], minlength=25)
    assert chi_square_p(counts, np.outer(probabilities, probabilities)) > 0.001


def test_a_long_tail_gets_its_share():
    logits = np.zeros(20_000, np.float32)
    logits[0] = np.log(len(logits) - 1)
    sampler = Sampler(Sampling(seed=0), [])
    draws = np.array([sampler.pick(logits, at) for at in range(3000)])
    counts = np.bincount(np.where(draws, 1 + draws // 2000, 0))
    assert chi_square_p(counts, np.array([0.5] + [0.05] * 10)) > 0.001


def test_a_token_keeps_its_noise_when_others_are_filtered():
    kept = set(np.argsort(LOGITS)[-10:])
    whole, filtered = (Sampler(Sampling(seed=5, top_k=k), []) for k in (0, 10))
    pairs = [(whole.pick(LOGITS, at), filtered.pick(LOGITS, at)) for at in range(200)]
    assert all(one == other if one in kept else other in kept for one, other in pairs)


@given(
    st.integers(0, 999),
    st.sampled_from([0.3, 1.0, 2.0]),
    st.sampled_from([0, 1, 50, 5000]),
    st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    st.sampled_from([0.0, 0.05]),
)
def test_filters_match_transformers(seed, temperature, top_k, top_p, min_p):
    from transformers.generation import logits_process as oracle

    logits = 3 * np.random.default_rng(seed).standard_normal(1000).astype(np.float32)
    scores = torch.tensor(logits).double()[None] / temperature
    scores = oracle.TopKLogitsWarper(top_k or 1000)(None, scores)
    scores = oracle.TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
    scores = oracle.MinPLogitsWarper(min_p)(None, scores)
    ids, _ = candidates(logits, Sampling(temperature, top_p, top_k, min_p))
    assert ids.tolist() == scores[0].isfinite().nonzero().ravel().tolist()


def test_penalties():
    logits = np.array([4, -1, 3, 0], np.float32)
    sampling = Sampling(
        0, repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: -7}
    )
    sampler = Sampler(sampling, prompt=[1])
    assert sampler.adjusted(logits, drafted=[0, 2, 0]).tolist() == [1, -2, 0.75, -7]
    for at, token in enumerate([0, 2, 0]):
        assert sampler.pick(logits, at) == token
        sampler.count(token)
    assert sampler.adjusted(logits).tolist() == [1, -2, 0.75, -7]
    assert logits.tolist() == [4, -1, 3, 0]


def test_logprobs_match_torch():
    expected = torch.tensor(LOGITS).log_softmax(0)
    scores = logprobs(LOGITS, 7, 3)
    assert scores.chosen == pytest.approx(expected[7].item())
    assert [id for id, _ in scores.top] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize("counted", range(4))
def test_drafted_tokens_count_towards_a_budget_and_min_tokens(counted):
    def pick(answer, **rules):
        sampler = Sampler(Sampling(0, **rules), [])
        for token in answer[:counted]:
            sampler.count(token)
        return sampler.pick(LOGITS, 0, answer[counted:])

    best, closing = int(LOGITS.argmax()), int(LOGITS.argmin())
    budget, withheld = Budget(3, (1, 2), closing), Withheld((best,), 3)
    assert pick([1, 2, 3], budget=budget) == pick([3, 1, 2], budget=budget) == closing
    for free in ([1, 2], [1, 3, 2], [1, 2, closing]):
        assert pick(free, budget=budget) == best
    assert pick([1, 2], withheld=withheld) != best == pick([1, 2, 3], withheld=withheld)
