"""What a step asks of the GPU, counted without running any kernel."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from ktruntime.backends.cuda import loading
from ktruntime.model.backend import Batch
from ktruntime.model.inputs import Capacity
from ktruntime.model.layers.connection import Residual
from ktruntime.model.step import Segment
from runtime.backends.cuda.hybrid import REAL_GPU, hybrid
from runtime.backends.cuda.simulated import Immediate
from stepping import random_ids

ahead_of_time = pytest.importorskip("runtime.backends.cuda.ahead_of_time")
aten = torch.ops.aten
FREE = {aten.empty, aten.new_empty, aten.empty_like, aten._unsafe_view}


class TorchKernels(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and op.overloadpacket not in FREE:
            self.launches.append(op)
        return op(*args, **(kwargs or {}))


class NoCallbacks(Immediate):
    def call(self, function, argument):
        raise AssertionError("a host callback")

    def capture(self, function):
        return lambda: None, function()


@pytest.fixture
def on_meta(monkeypatch):
    """Loads a pack without running a step, and collects the launches."""
    monkeypatch.setattr(loading, "first_steps", lambda *_: None)
    kernels = ahead_of_time.collecting(device := NoCallbacks("meta"))
    return partial(hybrid, device=device, kernels=kernels, check=False)


@pytest.mark.parametrize(
    ("family", "bits", "most"),
    [("deepseek_v3", 16, 17), ("glm4_moe", 8, 17), ("qwen3_moe", 16, 15), ("deepseek_v32", 8, 22)],
)
def test_the_launches_of_a_decoded_layer(tiny_pack, on_meta, family, bits, most):
    """With experts on both sides. Tensors on `meta` have no values for Python to wait for."""
    with on_meta(tiny_pack(family), 6, kv_bits=bits) as model:
        layer, device = model.decoder.layers[-1], model.backend.device
        launches = model.backend.gpu.kernels.launch.launches
        model.backend.gpu.span = model.context
        for rows in (1, 8):
            batch = Batch(*(device.empty((rows,), torch.int32) for _ in range(3)))
            stream = layer.begin(Residual(device.empty((rows, 256))), batch)()
            launches.clear()
            with TorchKernels(launches):
                layer.begin(stream, batch)()
            assert most - 3 <= len(launches) <= most, [getattr(x, "kernel", x) for x in launches]
            assert all(isinstance(each, ahead_of_time.Launch) for each in launches)


@pytest.mark.parametrize("family", tiny.SMALL_STATEFUL)
def test_a_graph_needs_no_value_of_a_state_or_a_window(tiny_pack, on_meta, family):
    """On `meta`, reading one would be an error."""
    pack = tiny_pack(family, **tiny.SMALL_STATEFUL[family])
    with on_meta(pack, 2) as model:
        model.main.graphs._step(8, model.context)
    arguments = [launch.arguments for launch in model.backend.gpu.kernels.launch.launches]
    assert any(each.get("WINDOW") or "conv_q" in each for each in arguments)


def test_the_rank_with_the_output_bias_sums_the_same_type_as_the_others(tiny_pack, on_meta):
    """NCCL does not compare the ranks' types. It would hang, or sum nonsense."""
    pack = tiny_pack("granitemoe", attention_bias=True, num_hidden_layers=1)
    with on_meta(pack, 0) as model:
        mixer, device = model.decoder.layers[0].mixer, model.backend.device
        x = device.empty((1, model.architecture.hidden), torch.bfloat16)
        batch = Batch(*(device.empty((1,), torch.int32) for _ in range(3)))
        assert mixer.o_bias is not None
        first, mixer.o_bias = mixer(x, batch), None
        assert first.dtype == mixer(x, batch).dtype


class Zeros(NoCallbacks):
    """For kernels that do not run: what they would have written is zero."""

    def empty(self, shape, dtype=torch.float32):
        return torch.zeros(tuple(shape), dtype=dtype)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm4_moe", *tiny.SMALL_STATEFUL])
def test_nothing_is_compiled_or_captured_after_the_start(tiny_pack, monkeypatch, family):
    pack = tiny_pack(family, **tiny.SMALL_STATEFUL.get(family, {"mtp": True}))
    options = {"gpu_prefill_threshold": 300, "gpu_prefill_tokens": 700, "gpu_experts": 2}
    options |= {"capacity": Capacity(1500, 30, 128, slots=14)}
    options |= {"mtp": Pack(pack).parts.get("mtp-000")}
    options |= {"check": lambda ops, comm, rehearse: rehearse()}
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    kernels = ahead_of_time.collecting(device := Zeros())
    with hybrid(pack, 3, device, kernels, **options) as model:
        launches, graphs = kernels.launch.launches, set(model.main.graphs.captured)
        compiled, start = {launch.variant for launch in launches}, 0
        launches.clear()
        for count in (1, 3, 129, 301, 17, 695, 7, 60, 1):
            segments = [Segment(random_ids(count, tiny.VOCAB), start, range(24), min(count, 70))]
            segments += [Segment([5], 9, [29], 1)] * (count % 2 and count > 1)
            hidden = model.step(segments).hidden
            if model.draft:
                model.draft_logits(model.predict(segments, [hidden]))
            start += count
        assert {launch.variant for launch in launches} - compiled == set()
        assert set(model.main.graphs.captured) == graphs and len(graphs) == 7


@pytest.mark.parametrize("multiprocessors", [128, 132])
def test_the_smallest_products_fill_the_gpu(multiprocessors):
    kernels = ahead_of_time.collecting(Immediate("meta"), 89, multiprocessors)
    for rows, columns in ahead_of_time.MATRICES:
        for tokens in (1, 8, 64):
            x = kernels.quantize(ahead_of_time.empty(tokens, columns), True)
            kernels.linear(x, ahead_of_time.packed(rows, columns, "int8"))
            runs, splits, _ = kernels.launch.launches[-1].grid
            assert runs * splits >= multiprocessors, (rows, columns)


@pytest.mark.skipif(bool(REAL_GPU), reason="a GPU compiles the kernels as it runs them")
@pytest.mark.longest
def test_the_kernels_compile_for_every_generation_without_spills():
    """In another process, since this one has Triton's interpreter switched on.

    Triton keeps what it has compiled, so only a changed kernel takes long again.
    """
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    compiled = [line.split()[:2] for line in done.stdout.splitlines()]
    assert {target for target, _ in compiled} == {f"sm_{n}" for n in (80, 86, 89, 90, 120)}
    assert all(["sm_89", kernel] in compiled for _, kernel in compiled)


def test_a_kernel_that_fails_after_the_start_names_the_way_out():
    class Broken:
        __name__ = "product"

        def __getitem__(self, grid):
            raise ValueError("does not compile")

    with pytest.raises(KtError, match=r"product kernel.*does not compile.*--device cpu"):
        ahead_of_time.Launcher(89, 128)(Broken(), (1,))
