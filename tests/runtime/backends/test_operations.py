"""Every operation of every back end against the reference, on equal inputs and awkward sizes.

A case takes a back end and a number, and yields steps: (tokens, a function that gives a result).
The number is 0, or else 1 for a small mistake, which the comparison must notice. To add an
operation, add a case to CASES.
"""

from contextlib import closing, nullcontext
from functools import cache, partial

import pytest
import torch

import realistic
from ktformats.blocks.dense import GELU, PROJECTIONS, SWIGLU
from ktformats.blocks.moe import Router
from ktformats.blocks.state import Paged, Recurrent
from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktformats.parts import embedding_table
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import deal_threads, read_topology
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.cuda.backend import GpuBackend
from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.host import Host
from ktruntime.backends.loader import PackReader
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.model.backend import Backend, Batch, DeltaWeights, Routing, Scores
from ktruntime.model.inputs import Capacity
from ktruntime.model.layers.layer import Layer
from ktruntime.model.layers.weights import PartWeights
from paths import ROOT
from runtime.backends.cuda.hybrid import REAL_GPU, plain_kernels, triton_device, triton_kernels

BACKENDS = "cpu", "torch", "triton"  # the last two on the GPU back end
LAYER, PAGES = "layer-001", 32
LONG, SHORT = 530, 130  # tokens. The first is more than two of the CPU's spans.
# Bounds on the worst token's relative error, on the CPU and on the GPU.
FLOAT = 1e-5, 1e-5
NORM = 1e-5, 2**-8  # the GPU gives BF16
PRODUCT, EXPERTS = (0.03, 0.012), (0.05, 0.02)  # of activations in 8 bits
HALF_PRODUCT = 1e-5, 1e-2
DELTA = 1e-4, 2**-8
CACHE = {16: (2e-3, 3e-3), 8: (4e-2, 4e-2)}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def row_wise(compute, width, ops, pack, slip):
    x, y = (ops.upload(randn(5, 3, width + 1, seed=seed) * 30)[..., :width] for seed in (0, 1))
    where = (torch.tensor(each).int() for each in ([0, 1, 77, 9999, 131000], [3, 3, 0, 4, 1]))
    positions, rows, weight, bias = map(ops.upload, (*where, *randn(2, width)))
    frequencies = ops.upload(randn(width // 2 - 1).abs())

    def rope(interleaved):
        return ops.rope(x, ops.angles(positions, frequencies, 1.3), interleaved)

    operations = {
        "rms_norm": lambda: ops.norm(x, weight, 1e-5 + 90 * slip),
        "row_norm": lambda: ops.norm(x[:, 1], weight, 1e-5 + 90 * slip),
        "layer_norm": lambda: ops.norm(x, weight, 1e-5 + 90 * slip, bias),
        "add": lambda: ops.add(x[:, 0], y[:, 1], 0.22 + slip / 100),
        "add_bias": lambda: ops.add(x[:, 0], weight if slip else bias),
        "add_norm": lambda: ops.concat(*ops.add_norm(x[:, 0], y[:, 0], 0.5 + slip, weight, 1e-5)),
        "swiglu": lambda: ops.swiglu(*(x[:, 0], y[:, 0])[:: 1 - 2 * slip]),
        "gate": lambda: ops.gate(*(x[:, 0], y[:, 0])[:: 1 - 2 * slip]),
        "token_gate": lambda: ops.gate(x[:, 0], y[:, slip, :1]),
        "gelu": lambda: ops.swiglu(
            ops.add(y[:, 0], y[:, 0], -0.95), x[:, 0], SWIGLU if slip else GELU
        ),
        "scale": lambda: ops.scale(x[:, 0], weight[slip : slip + 1]),
        "soft_cap": lambda: ops.soft_cap(ops.add(x[:, 0], y[:, 0]), 30.0 + slip),
        "take": lambda: ops.take(x[:, 2], rows, 0.5 + slip),
        "rope": lambda: rope(bool(slip)),
        "interleaved_rope": lambda: rope(not slip),
    }
    yield 5, operations[compute]


def routing(router, ops, pack, slip):
    logits = ops.upload(randn(50, router.experts) * (2 + slip / 10))
    bias = ops.upload(randn(router.experts) / 4) if router.bias else None
    yield 50, lambda: ops.route(Scores(logits, router, bias)).ids
    yield 50, lambda: ops.split_lightest(ops.route(Scores(logits, router, bias)), 1)[0].ids
    yield 50, lambda: ops.route(Scores(logits, router, bias)).topk_weights


def scaled_routes(ops, pack, slip):
    logits, scales = ops.upload(randn(50, 8)), ops.upload(randn(8).roll(slip))
    yield 50, lambda: ops.scale_routes(ops.route(Scores(logits, Router(8, 2))), scales).topk_weights


def embedding(ops, pack, slip):
    table = ops.table(spec := embedding_table(pack.parts))
    ids = torch.linspace(spec.shape[0] - 1, 0, 9).int()
    yield 9, lambda: table(ids, 1.5 + slip)


def products(roles, tokens, ops, pack, slip):
    specs = [pack.parts[LAYER].tensors[role] for role in roles]
    product, x = ops.matrices(*specs), ops.upload(randn(tokens, specs[0].shape[1]).roll(slip, 1))
    yield tokens, lambda: ops.concat(*product(x))


def mlp(tokens, ops, pack, slip):
    """After a norm, whose output the GPU has rounded already."""
    forward = ops.mlp(*(pack.parts[LAYER].tensors[f"shared_{role}"] for role in PROJECTIONS))
    x, weight = map(ops.upload, (randn(tokens, 256).roll(slip, 1), randn(256)))
    yield tokens, lambda: forward(ops.norm(x, weight, 1e-5))()


def absorbed(ops, pack, slip):
    part = pack.parts[LAYER]
    to_latent, to_value = ops.absorbed(part.tensors["kv_b"], mixer := part.layer.mixer)
    x = ops.upload(randn(7, mixer.heads, mixer.nope_dim).roll(slip, 1))
    yield 7, lambda: to_value(to_latent(x))


def experts(tokens, ops, pack, slip):
    """Expert 5 has more tokens than a tile, several have none, and some slots are empty."""
    ids = torch.tensor([[5 - slip, -1, (2, 7, -1)[token % 3]] for token in range(tokens)]).int()
    x, *routes = map(ops.upload, (randn(tokens, 256), ids, randn(tokens, 3).abs() + 0.1))
    layer = ops.experts(pack.parts[LAYER])
    yield tokens, lambda: layer.submit(x, Routing(*routes))()


def two_sequences(ops, first):
    """So many tokens and 70 on scattered pages, then a step with two and one more."""
    if isinstance(ops, GpuBackend):
        ops.gpu.span = first + 46
    pages = ops.upload(randn(PAGES).argsort().int())
    for positions, tables in (
        ([*range(first), *range(70)], [0] * first + [16] * 70),
        ([first, first + 1, 70], [0, 0, 16]),
    ):
        where = (ops.upload(torch.tensor(each).int()) for each in (positions, tables))
        yield len(positions), Batch(*where, pages)


def attention(heads, state, top_k, tokens, ops, pack, slip):
    cache, index = ops.cache(state), ops.cache(Paged(1, 24, 0, latent=True))
    scale = state.key_dim**-0.5 * (1.5 if top_k else 1.5 + slip / 2)
    for n, batch in two_sequences(ops, tokens):
        q, k = randn(n, heads, state.key_dim), randn(n, state.heads, state.key_dim, seed=1)
        inputs = [*map(ops.upload, (q, k)), None if state.latent else ops.upload(k.flip(2) + 1)]
        # Exact in 16 bits, or a close choice would flip.
        index_inputs = randn(n, 20, 24), randn(n, 1, 24), randn(n, 20)
        index_inputs = [ops.upload((x * 64).round() / 64) for x in index_inputs]

        def step(inputs=inputs, index_inputs=index_inputs, batch=batch):
            if top_k:
                batch.selection = index.select(*index_inputs, top_k + slip, batch)
            return cache.attend(*inputs, scale, batch)

        yield n, step


def windowed(window, ops, pack, slip):
    cache, sinks = ops.cache(Paged(2, 64, 64, window=window + slip)), ops.upload(randn(6) * 3)
    for n, batch in two_sequences(ops, LONG):
        inputs = [ops.upload(randn(n, heads, 64, seed=i)) for i, heads in enumerate((6, 2, 2))]
        yield n, lambda x=inputs, batch=batch: cache.attend(*x, 0.2, batch, sinks)


def recurrence(shape, tokens, ops, pack, slip):
    """From heads that forget at once to ones that hardly do."""
    taps = (randn(width * shape.taps, seed=i) for i, width in enumerate(shape.widths[:3]))
    rates = -torch.linspace(-7, 4, shape.heads).exp() * (1 + slip / 4)
    weights = DeltaWeights(*map(ops.upload, (*taps, rates, randn(shape.heads))))
    scan, x, whole = ops.recurrence(shape), randn(tokens, shape.width), Batch.of_sequence(tokens)
    batch = Batch.uploaded(
        whole.positions, whole.tables, ops.upload(whole.pages), ops.upload, whole.slots
    )
    x = ops.upload(x)
    yield tokens, lambda: scan(x, weights, batch).flatten(1)


def large_channels(case, ops, pack, slip):
    """Without the values' outlier, which would hide the error of all other channels."""
    cache = ops.cache(realistic.LARGE_CHANNELS[case][0])
    for n, batch in two_sequences(ops, SHORT):
        inputs = [x if x is None else ops.upload(x) for x in realistic.attention_inputs(case, n)]
        yield n, lambda x=inputs, batch=batch: cache.attend(*x, 1 + slip / 2, batch)[..., 8:]


def block(name, ops, pack, slip):
    """The fused operations, as a layer calls them."""
    layer = Layer(PartWeights(ops, pack.architecture, pack.parts[LAYER]))
    x, whole = ops.upload(randn(3, 256).roll(slip, 0)), Batch.of_sequence(3)
    batch = Batch(*map(ops.upload, (whole.positions, whole.tables, whole.pages)))
    yield 3, lambda: layer.mixer(x, batch) if name == "mixer" else layer.ffn(x, batch)()


ROW_WISE = "rms_norm row_norm layer_norm add add_bias add_norm swiglu take rope interleaved_rope"
ROW_WISE += " gate token_gate gelu scale soft_cap"
ROUTERS = {
    "softmax": Router(8, 2),
    "unnormalized": Router(130, 8, normalize=False),
    "biased softmax": Router(32, 4, bias=True, groups=4, top_groups=2),
    "grouped": Router(256, 8, "sigmoid", bias=True, scale=2.5, groups=8, top_groups=4),
    "sigmoid": Router(6, 6, "sigmoid", normalize=False),
}
STATES = {
    "grouped": (6, Paged(2, 96, 96)),
    "wide": (8, Paged(1, 512, 512)),
    "odd": (15, Paged(3, 24, 24)),
    "latent": (20, Paged(1, 576, 512, latent=True)),
    "odd latent": (40, Paged(1, 88, 72, latent=True)),
}
ATTENTION = {
    f"{length} {name}": (partial(attention, *shape, 0, tokens), {"only": backend})
    for name, shape in STATES.items()
    # Plain torch has no spans, and gathers all keys anew for each token.
    for length, tokens, backend in (("long", LONG, "cpu"), ("short", SHORT, "torch"))
}
INT4, GQA = {"to": "amxint4", "dense": "int4"}, {"family": "glm4_moe"}
# Name: (case, bounds, settings)
CASES = {
    **{
        f"{name} {width}": (
            partial(row_wise, name, width),
            NORM if "norm" in name or name == "gelu" else FLOAT,
            {},
        )
        for name in ROW_WISE.split()
        for width in (6, 16, 50, 200)
    },
    **{f"route {name}": (partial(routing, router), FLOAT, {}) for name, router in ROUTERS.items()},
    "scaled routes": (scaled_routes, FLOAT, {}),
    "embedding": (embedding, FLOAT, {}),
    "bf16 embedding": (embedding, FLOAT, {"dense": "bf16"}),
    "tied embedding": (embedding, FLOAT, INT4 | {"family": "granitemoe"}),
    "router product": (partial(products, ["router"], 9), FLOAT, {}),
    "bf16 product": (partial(products, ["q_b"], 9), HALF_PRODUCT, {"dense": "bf16"}),
    "absorbed": (absorbed, HALF_PRODUCT, {}),
    **{
        f"{codec} {name}": (case, bounds, settings)
        for codec, settings in {"int8": {}, "int4": INT4}.items()
        for name, (case, bounds) in {
            "product of 1": (partial(products, ["q_a", "kv_a"], 1), PRODUCT),
            "product of 70": (partial(products, ["q_b"], 70), PRODUCT),
            "mlp of 3": (partial(mlp, 3), EXPERTS),
            "mlp of 9": (partial(mlp, 9), EXPERTS),
            "experts of 2": (partial(experts, 2), EXPERTS),
            "experts of 20": (partial(experts, 20), EXPERTS),
        }.items()
    },
    "streamed experts": (partial(experts, 20), EXPERTS, {"streaming": True}),
    **{
        f"{name} attention {bits}": (case, CACHE[bits], {"bits": bits} | settings)
        for name, (case, settings) in ATTENTION.items()
        for bits in (16, 8)
    },
    **{
        f"top {top_k}": (
            partial(attention, 2, Paged(1, 32, 16, latent=True), top_k, LONG),
            CACHE[16],
            {},
        )
        for top_k in (1, 17, 300)
    },
    **{
        name: (partial(large_channels, name), (0.02, 0.02), {"bits": 8, "overall": True})
        for name in realistic.LARGE_CHANNELS
    },
    **{f"window {n}": (partial(windowed, n), CACHE[16], {}) for n in (1, 37, 128, 300)},
    "delta rule": (partial(recurrence, Recurrent(6, 2, 128, 128, 4), 150), DELTA, {}),
    "odd delta rule": (partial(recurrence, Recurrent(3, 3, 32, 96, 2), 150), DELTA, {}),
    "short delta rule": (partial(recurrence, Recurrent(4, 2, 96, 64, 3), 5), DELTA, {}),
    "biased experts": (partial(experts, 20), EXPERTS, {"family": "gpt_oss"}),
    "few biased experts": (partial(experts, 2), EXPERTS, {"family": "gpt_oss"}),
    "few GELU experts": (partial(experts, 2), EXPERTS, {"family": "gemma4_text"}),
    "attend": (partial(block, "mixer"), (0.05, 0.02), GQA),
    "attend_latent": (partial(block, "mixer"), (0.05, 0.02), {}),
    "select": (partial(block, "mixer"), (0.05, 0.02), {"family": "deepseek_v32"}),
    "moe": (partial(block, "ffn"), (0.05, 0.02), {}),
}


@pytest.fixture(scope="module")
def thread_pool():
    with closing(ThreadPool(deal_threads(read_topology(), 3, oversubscribe=True))) as thread_pool:
        yield thread_pool


@pytest.fixture(scope="module")
def pack_of(tiny_pack):
    def pack(family="deepseek_v3", to="amxint8", dense="int8", **_):
        return Pack(tiny_pack(family, to, dense=dense))

    return pack


@pytest.fixture(scope="module")
def host(pack_of):
    thread_pool = ThreadPool(deal_threads(read_topology(), 2, 2, oversubscribe=True))
    host = Host(GpuContext(triton_device(), None), thread_pool, pack_of().architecture, 8)
    with host.closing:
        yield host


def results(case, ops, pack, slip=0, before_last=lambda: None):
    steps = list(case(ops, pack, slip))
    ops.finish_loading()
    for tokens, step in steps:
        if step is steps[-1][1]:
            before_last()
        yield ops.download(ops.record(lambda _, step=step: step(), tokens)(tokens)).double()


class Watched(ReferenceBackend):
    used = set()  # noqa: RUF012

    def __getattribute__(self, name):
        Watched.used.add(name)
        return super().__getattribute__(name)


@cache
def reference_results(case, folder, slip):
    pack = Pack(folder)
    return list(results(case, Watched(PackWeights(pack)), pack, slip))


def worst_error(got, expected, overall):
    pairs = list(zip(got, expected, strict=True))
    if overall:
        return max(float((a - b).norm() / b.norm()) for a, b in pairs)
    errors = [(a - b).norm(dim=-1) / (b.norm(dim=-1) + 1e-30) for a, b in pairs]
    return float(torch.cat([each.flatten() for each in errors]).max())


def runs_on(name, backend):
    """Triton attends only in the fused operations. cuda/test_attention.py has their shapes."""
    case, _, settings = CASES[name]
    if "only" in settings:
        return backend == settings["only"]
    case = getattr(case, "func", case)
    if backend == "triton" and name in ("delta rule", "odd delta rule"):
        return bool(REAL_GPU)  # too slow in the interpreter
    return backend != "triton" or case not in (absorbed, attention, windowed, large_channels)


@pytest.mark.parametrize(
    ("name", "backend"), [(name, b) for name in CASES for b in BACKENDS if runs_on(name, b)]
)
def test_an_operation(name, backend, pack_of, thread_pool, host):
    case, bounds, settings = CASES[name]
    pack, bits, gpu = pack_of(**settings), settings.get("bits", 16), host.gpu
    reader, kernels = PackReader(pack, check=False), plain_kernels()
    if backend == "cpu":
        ops = CpuBackend(reader, thread_pool, Capacity(1024, PAGES, 600, slots=PAGES), bits)
    else:
        ops = GpuBackend(host, reader, PAGES, bits, {LAYER: range(8)}, slots=PAGES)
    gpu.kernels, gpu.span = kernels, 64
    if backend == "triton":  # its interpreter is slow, so plain torch fills the cache
        kernels = triton_kernels()
    with ops.streaming([], 20) if backend != "cpu" and "streaming" in settings else nullcontext():
        got = list(results(case, ops, pack, before_last=lambda: setattr(gpu, "kernels", kernels)))
    expected = (reference_results(case, pack.folder, slip) for slip in (0, 1))
    right, wrong = (worst_error(got, each, "overall" in settings) for each in expected)
    assert right < bounds[backend != "cpu"] < wrong / 2


NO_ARITHMETIC = {"close", "collective", "copy_pages", "state_memory", "arithmetic", "replay"}
# Few families have these. Their own files run them on each back end.
ELSEWHERE = {
    "model/test_deepseek_v4.py": ("compressed", "select_entries", "long_rows"),
    "model/test_hyper.py": ("weigh_streams", "mix_streams"),
    "model/test_minimax_m3.py": ("select_blocks",),
    "model/test_glm_next.py": ("pooled_keys",),
    "model/test_qwen4.py": (
        "run_indexer", "select_runs", "delays", "ngram_table", "blend_streams", "gate_value",
        "norm_streams", "inject", "silu", "convolve",
    ),
}  # fmt: skip


def test_the_cases_cover_every_operation(pack_of):
    for name, (case, _, settings) in CASES.items():
        if "attention" not in name:
            reference_results(case, pack_of(**settings).folder, 0)
    methods = {name for name, value in vars(Backend).items() if callable(value)}
    assert methods - Watched.used == NO_ARITHMETIC | {
        name for each in ELSEWHERE.values() for name in each
    }
    assert all((ROOT / "tests/runtime" / file).is_file() for file in ELSEWHERE)


@pytest.fixture
def cpu(thread_pool):
    return CpuBackend(None, thread_pool, Capacity(64, 1, 50), 16)


@pytest.mark.parametrize("router", ROUTERS.values())
def test_routes_stay_in_range_on_nan(cpu, router):
    logits, bias = randn(50, router.experts), randn(router.experts) if router.bias else None
    logits[::2] = torch.nan
    ids = cpu.record(lambda _: cpu.route(Scores(logits, router, bias)).ids, 50)(50)
    assert ((ids >= 0) & (ids < router.experts)).all()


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
def test_a_torch_operation_cannot_be_recorded(cpu, slip):
    x = torch.ones(3, 16)
    with pytest.raises(RuntimeError, match="cannot be recorded"):
        cpu.record(lambda _: slip(cpu.add(x, x)), 3)
