"""Each CPU operation against plain torch, on equal inputs and awkward sizes."""

from contextlib import closing

import pytest
import torch

import realistic
from ktformats.blocks.moe import Router
from ktformats.blocks.state import Paged
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import deal_threads, read_topology
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.backend import Batch
from ktruntime.model.inputs import Capacity

REFERENCE = ReferenceBackend(None)
CACHE_BOUNDS = {16: 2e-3, 8: 4e-2}  # rounding keys and values


@pytest.fixture(scope="module")
def thread_pool():
    with closing(ThreadPool(deal_threads(read_topology(), 3, oversubscribe=True))) as thread_pool:
        yield thread_pool


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def both(thread_pool, compute, rows, kv_bits=16):
    ops = CpuBackend(None, thread_pool, Capacity(1024, 32, rows), kv_bits)
    return ops.record(lambda _: compute(ops), rows)(rows).clone(), compute(REFERENCE)


@pytest.mark.parametrize("width", [6, 16, 50, 200])
def test_row_wise_operations(thread_pool, width):
    x, y = torch.randn(2, 5, 3, width + 1)[..., :width] * 30
    weight, bias = torch.randn(2, width)
    positions, frequencies = (
        torch.tensor([0, 1, 77, 9999, 131000]).int(),
        torch.rand(width // 2 - 1),
    )
    rows = torch.tensor([3, 3, 0, 4, 1]).int()
    operations = [
        lambda ops: ops.norm(x, weight, 1e-5),
        lambda ops: ops.norm(x, weight, 1e-5, bias),
        lambda ops: ops.add(x[:, 0], y[:, 1], 0.22),
        lambda ops: ops.add(x[:, 0], bias),
        lambda ops: ops.swiglu(x[:, 0], y[:, 0]),
        lambda ops: ops.concat(x, y[..., :3]),
        lambda ops: ops.take(x[:, 2], rows, 0.5),
        lambda ops: ops.rope(x, ops.angles(positions, frequencies, 1.3), False),
        lambda ops: ops.rope(x, ops.angles(positions, frequencies, 1.3), True),
    ]
    for operation in operations:
        torch.testing.assert_close(*both(thread_pool, operation, 5), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "router",
    [
        Router(8, 2, "softmax"),
        Router(130, 8, "softmax", normalize=False),
        Router(256, 8, "sigmoid", bias=True, scale=2.5, groups=8, top_groups=4),
        Router(32, 4, "softmax", bias=True, groups=4, top_groups=2),
        Router(6, 6, "sigmoid", normalize=False),
    ],
)
def test_routing(thread_pool, router):
    logits = torch.randn(50, router.experts) * 2
    bias = torch.randn(router.experts) / 4 if router.bias else None
    assert torch.equal(
        *(r.int() for r in both(thread_pool, lambda o: o.route(logits, router, bias).ids, 50))
    )
    torch.testing.assert_close(
        *both(thread_pool, lambda ops: ops.route(logits, router, bias).topk_weights, 50)
    )
    logits[::2] = torch.nan
    ids, _ = both(thread_pool, lambda ops: ops.route(logits, router, bias).ids, 50)
    assert ((ids >= 0) & (ids < router.experts)).all()


def two_sequences(first, second):
    positions = torch.cat([torch.arange(first), torch.arange(second)]).int()
    tables = torch.tensor([0] * first + [16] * second).int()
    return positions, tables, torch.randperm(32).int()


def worst_error(got, expected):
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@pytest.mark.parametrize("kv_bits", [16, 8])
@pytest.mark.parametrize(
    ("heads", "shape"),
    [
        (4, Paged(2, 64, 64)),
        (15, Paged(3, 24, 24)),
        (40, Paged(1, 88, 72, latent=True)),
    ],
)
def test_attention_matches(thread_pool, heads, shape, kv_bits):
    where, rows = two_sequences(530, 70), 600
    q, k = torch.randn(rows, heads, shape.key_dim), torch.randn(rows, shape.heads, shape.key_dim)
    v = None if shape.latent else torch.randn(rows, shape.heads, shape.value_dim)
    caches = []

    def attend(ops, scale=0.2):
        caches.append(ops.cache(shape))
        return caches[-1].attend(q, k, v, scale, Batch(*where))

    got, expected = both(thread_pool, attend, rows, kv_bits)
    assert worst_error(got, expected) < CACHE_BOUNDS[kv_bits]
    assert worst_error(got, attend(REFERENCE, 0.23)) > 2 * CACHE_BOUNDS[kv_bits]


@pytest.mark.parametrize("case", realistic.LARGE_CHANNELS)
def test_an_8_bit_cache_bears_large_channels(thread_pool, case):
    where, inputs, caches = two_sequences(130, 70), realistic.attention_inputs(case, 200), []

    def attend(ops):
        caches.append(ops.cache(realistic.LARGE_CHANNELS[case][0]))
        return caches[-1].attend(*inputs, 1.0, Batch(*where))

    # Without the values' outlier, which would hide the error of all other channels
    got, expected = (out[..., 8:] for out in both(thread_pool, attend, 200, kv_bits=8))
    assert (got - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("top_k", [1, 17, 300])
def test_the_indexer_picks_the_same_positions(thread_pool, top_k):
    where, rows, index = two_sequences(530, 70), 600, Paged(1, 24, 0, latent=True)
    shape, caches = Paged(1, 32, 16, latent=True), []
    index_q, index_k = torch.randn(rows, 30, 24), torch.randn(rows, 1, 24).half().float()
    q, k, weights = torch.randn(rows, 2, 32), torch.randn(rows, 1, 32), torch.randn(rows, 30)

    def attend(ops, top_k=top_k):
        caches.extend([ops.cache(index), ops.cache(shape)])
        batch = Batch(*where)
        batch.selection = caches[-2].select(index_q, index_k, weights, top_k, batch)
        return caches[-1].attend(q, k, None, 0.05, batch)

    got, expected = both(thread_pool, attend, rows)
    assert worst_error(got, expected) < CACHE_BOUNDS[16]
    assert worst_error(got, attend(REFERENCE, top_k + 1)) > 10 * CACHE_BOUNDS[16]


@pytest.mark.parametrize(
    "slip",
    [
        lambda x: x * 2,
        lambda x: x.relu_(),
        lambda x: torch.cat([x, x]),
        lambda x: x.T.flatten(),
        lambda x: x[0, 0].item(),
    ],
)
def test_a_torch_operation_cannot_be_recorded(thread_pool, slip):
    x = torch.ones(3, 16)
    with pytest.raises(RuntimeError, match="cannot be recorded"):
        both(thread_pool, lambda ops: slip(ops.add(x, x)), 3)
