"""What attention costs, as seen in the real kernels.

Loads and dot products are counted in Triton's interpreter, with the real tiles and widths but few
heads and tokens. Launches, grids and memory are watched at full size, on tensors without memory.
"""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ktformats.blocks.mla import Indexer
from ktruntime.backends.cuda.attention_memory import attention_bytes
from runtime.backends.cuda.attention_launches import CONTEXT, MODELS, R1, layer
from runtime.backends.cuda.attention_layers import Layer
from runtime.backends.cuda.hybrid import REAL_GPU, triton_kernels

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(bool(REAL_GPU), reason="these count in the interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # skipped kernels leave any bits behind
]

QWEN = MODELS["Qwen3-235B"]
TARGETS = {86: 82, 89: 128, 90: 132, 120: 170}  # with the multiprocessors of a common card


class Launches:
    """Runs only the kernels that it is told to, and notes all."""

    def __init__(self, *running, architecture=89, multiprocessors=1):
        self.architecture, self.multiprocessors = architecture, multiprocessors
        self.running, self.seen = running, []
        self.attention = type(triton_kernels().attention)(self)

    def __call__(self, kernel, grid, **arguments):
        assert grid[0] < 2**31 and max(grid[1:], default=0) < 2**16
        self.seen.append(self.note(kernel, grid, arguments))
        if kernel.__name__ in self.running:
            kernel[grid](**arguments)

    def note(self, kernel, grid, arguments):
        return SimpleNamespace(name=kernel.__name__, grid=grid, arguments=arguments)

    def only(self, name):
        (launch,) = (each for each in self.seen if each.name == name)
        return launch


class Torch(TorchDispatchMode):
    """Notes torch's own kernels, their multiplications and the peak of new memory."""

    def __init__(self):
        super().__init__()
        self.kernels, self.multiplications, self.live, self.peak = [], 0, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if "empty" not in name and not op.is_view:
            self.kernels.append(name)
        if name == "mm":
            self.multiplications += args[0].numel() * args[1].shape[1]
        elif "empty" in name:
            self._add(result.nbytes)
            weakref.finalize(result.untyped_storage(), self._add, -result.nbytes)
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.fixture
def counted(monkeypatch):
    triton_kernels()
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    load, dot, addresses = Builder.create_masked_load, Builder.create_dot, []

    def watched_load(builder, pointers, mask, *rest):
        addresses.append(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)])
        return load(builder, pointers, mask, *rest)

    def watched_dot(builder, a, b, *rest):
        counts.multiplications += a.data.size * b.data.shape[1]
        return dot(builder, a, b, *rest)

    def reads(tensor):
        """How often each element was read, of those that were."""
        first, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        inside = [each for each in addresses if each.size and first <= each.flat[0] < end]
        return np.unique(np.concatenate(inside), return_counts=True)[1]

    counts = SimpleNamespace(multiplications=0, reads=reads)
    monkeypatch.setattr(Builder, "create_masked_load", watched_load)
    monkeypatch.setattr(Builder, "create_dot", watched_dot)
    return counts


def expanded_form(spec, tokens):
    """The multiplications of a whole prompt: one expansion, and each pair that the mask leaves."""
    head, pairs = spec.nope_dim + spec.value_dim, tokens * (tokens + 1) // 2
    return spec.heads * (tokens * spec.kv_rank * head + pairs * (head + spec.rope.dim))


# The masked half of the blocks on the diagonal counts for far more here than in a long prompt.
@pytest.mark.parametrize("name", ["R1", "GLM-5"])
def test_latent_prefill_costs_what_the_expanded_form_does(counted, name):
    spec, kernels = replace(MODELS[name], heads=1, indexer=None), Launches("prefill_expanded")
    tokens, model = 4 * kernels.attention.launches.tiles.expanded.queries, Layer(spec, 16, 1)
    with Torch() as observed:
        model.step(kernels.attention, (0, tokens))
    assert (
        1
        <= (counted.multiplications + observed.multiplications) / expanded_form(spec, tokens)
        < 1.1
    )
    launch = kernels.only("prefill_expanded")
    reads = counted.reads(launch.arguments["expanded"])
    assert (reads.max(), reads.min()) == (launch.grid[0], 1) and launch.arguments["M"] >= 64


@pytest.mark.parametrize("tokens", [8192, 32768])
def test_a_streamed_prompt_pays_little_for_expanding_in_each_chunk(tokens):
    step = layer(Launches(), R1, 16)
    with Torch() as observed:
        for start in range(0, tokens, 4096):
            step((start, 4096))
    again = observed.multiplications - R1.heads * tokens * R1.kv_rank * (R1.nope_dim + R1.value_dim)
    assert set(observed.kernels) == {"mm"} and 0 < again / expanded_form(R1, tokens) < 0.09


@pytest.mark.parametrize(("tokens", "expands"), [(100, False), (200, True)])
def test_a_short_turn_of_a_long_conversation_is_absorbed(tokens, expands):
    layer(kernels := Launches(), R1, 16)((30000, tokens))
    assert any(each.name == "prefill_expanded" for each in kernels.seen) == expands


def test_grouped_prefill_reads_a_key_once_for_each_block_of_queries(counted):
    kernels, model = Launches("prefill_heads"), Layer(replace(QWEN, heads=1, kv_heads=1), 16, 1)
    model.step(kernels.attention, (400, 256))
    pairs = sum(range(401, 657))
    assert 1 <= counted.multiplications / (pairs * 2 * QWEN.head_dim) < 1.2
    for part in model.caches[0].keys, model.caches[0].values:
        reads = counted.reads(part.entries)
        assert len(reads) == 656 * QWEN.head_dim and (reads.max(), reads.min()) == (2, 1)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(("spec", "drafts", "times"), [(R1, 1, 2), (QWEN, 1, 1), (QWEN, 4, 1)])
def test_decoding_reads_the_cache_at_most_twice(counted, spec, drafts, times, bits):
    narrow = replace(spec, nope_dim=1, value_dim=1) if spec is R1 else spec  # kv_b plays no part
    kernels, model = Launches("attend_split", multiprocessors=4), Layer(narrow, bits, 1)
    model.step(kernels.attention, (70, drafts), graph=True)
    cache = model.caches[0]
    for part in cache.keys.entries, cache.keys.rope if spec is R1 else cache.values.entries:
        reads = counted.reads(part)
        assert len(reads) == (70 + drafts) * part[0].numel() and set(reads) == {times}


@pytest.mark.parametrize("architecture", TARGETS)
@pytest.mark.parametrize("name", [name for name in MODELS if "window" not in name])
def test_one_token_fills_the_gpu_with_two_readers_of_a_key_at_most(name, architecture):
    kernels = Launches(architecture=architecture, multiprocessors=TARGETS[architecture])
    layer(kernels, MODELS[name], 16)((32767, 1), graph=True)
    readers, _, splits = kernels.only("attend_split").grid
    assert readers <= 2 * MODELS[name].state()[0].heads
    assert readers * splits >= min(128, TARGETS[architecture])


@pytest.mark.parametrize("length", [100, 700])
def test_sparse_attention_reads_the_chosen_and_the_indexer_the_true_length(counted, length):
    spec = replace(R1, heads=16, nope_dim=1, value_dim=1, indexer=Indexer(64, 128, 40, False))
    kernels = Launches("index_scores", "top_positions", "attend_split")
    (model := Layer(spec, 16, 1)).step(kernels.attention, (length - 1, 1), graph=True)
    latents, index_keys = (counted.reads(cache.keys.entries) for cache in model.caches)
    assert latents.sum() == 40 * spec.kv_rank and index_keys.sum() == length * 128
    scores = kernels.only("top_positions").arguments["scores"]
    reads = counted.reads(scores)
    assert scores.numel() > 2000 and length <= len(reads) < length + 64 and reads.max() <= 8


def test_the_indexer_reads_a_key_once_for_a_block_of_queries(counted):
    spec = replace(MODELS["GLM-5"], heads=1)
    (model := Layer(spec, 16, 1)).step(Launches("index_scores").attention, (100, 8))
    assert counted.reads(model.caches[1].keys.entries).max() <= 2


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("name", MODELS)
def test_a_graph_takes_three_launches_and_three_more_for_an_indexer(name, bits):
    step = layer(kernels := Launches(multiprocessors=128), MODELS[name], bits)
    for tokens in 1, 4, 64:
        kernels.seen.clear()
        with Torch() as observed:
            step((CONTEXT - tokens, tokens), graph=True)
        assert len(kernels.seen) == (6 if MODELS[name].selected else 3) and not observed.kernels


class Variants(Launches):
    def note(self, kernel, grid, arguments):
        """What Triton compiles a kernel anew for."""
        fixed = kernel.kwargs.get("do_not_specialize") or ()

        def kind(name, value):
            if isinstance(value, torch.Tensor):
                return value.dtype, name in fixed or value.storage_offset() * value.itemsize % 16
            if isinstance(value, int) and not name.isupper() and not name.startswith("num_"):
                return abs(value) < 2**31, name in fixed or (value == 1, value % 16 == 0)
            return value

        return kernel.__name__, *(kind(*each) for each in arguments.items())


STEPS = [
    [(0, 4096)],
    [(CONTEXT - 4096, 4096)],
    [(100000, 512)],
    [(5, 3)],
    [(17, 1), (2000, 333), (9000, 5), (30001, 101), (1, 1), (77, 2001), (64, 1)],
]


@pytest.mark.parametrize("name", MODELS)
def test_short_steps_from_position_0_reach_every_variant(name):
    step = layer(kernels := Variants(multiprocessors=128), MODELS[name], 8)
    for tokens in 1, 2, 8:
        step((0, tokens), graph=True)
    early = set(kernels.seen)
    step((0, 65))
    warm = set(kernels.seen)
    for sequences in STEPS:
        step(*sequences)
    assert early < warm == set(kernels.seen) and len(warm) <= 12


@pytest.mark.parametrize("name", MODELS)
def test_the_planner_knows_the_peak(name):
    step = layer(Variants(multiprocessors=170), spec := MODELS[name], 16)  # it keeps no tensors
    shares = []
    for sequences in [*STEPS, [(CONTEXT - 64, 64)]]:
        with Torch() as observed:
            step(*sequences)
        tokens, context = sum(count for _, count in sequences), max(map(sum, sequences))
        shares.append(observed.peak / attention_bytes(spec, tokens, context))
    assert 0.8 < max(shares) <= 1.01  # the batch's own tensors count here too
