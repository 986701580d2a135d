"""Compiles the real launches without a GPU, at the widths of real models.

Prints each one's registers and shared memory. By default, one variant of each kernel is compiled
for sm_89, and the other targets take turns. `--all` compiles every variant for every target.
"""

import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from ktconvert.calibration.triton.trellis import round_panel
from ktformats.blocks.dense import SWIGLU, Activation
from ktformats.blocks.hyper import HyperConnection
from ktformats.blocks.moe import Router
from ktformats.codecs.tiles import BLOCK, blocks
from ktformats.pack.manifest import Encoding
from ktruntime.backends.cuda.lanes import Lane, Task
from ktruntime.backends.cuda.operands import Bank, PackedShape, Placement, SortedPairs
from ktruntime.backends.cuda.triton.kernels import TritonKernels
from ktruntime.backends.cuda.triton.launcher import Launcher
from ktruntime.model.backend import Scores
from runtime.backends.cuda import attention_launches
from runtime.backends.cuda.simulated import Immediate

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that a block may have
# Rows and columns of the dense matrices of R1's and of Qwen3-235B's layers.
MATRICES = (
    (2176, 7168),
    (24576, 1536),
    (7168, 16384),
    (4096, 7168),
    (7168, 2048),
    (9216, 4096),
    (4096, 8192),
)
R1_ROUTER = Router(256, 8, "sigmoid", bias=True, scale=2.5, groups=8, top_groups=4)
# Of R1, Qwen3-235B, Qwen3.5-397B and gpt-oss-120b.
LAYERS = (
    (7168, 2048, R1_ROUTER, SWIGLU),
    (4096, 1536, Router(128, 8), SWIGLU),
    (4096, 1024, Router(512, 10), SWIGLU),
    (2880, 2944, Router(128, 4), Activation(1.702, 7.0, 1.0)),
)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    @property
    def variant(self):
        """What Triton compiles anew for: types, constants, and which numbers are round."""
        kernel = self.kernel
        fixed = (
            getattr(kernel, "do_not_specialize", None)
            or getattr(kernel, "kwargs", {}).get("do_not_specialize")
            or ()
        )

        def kind(name, value):
            if isinstance(value, torch.Tensor):
                return (
                    value.dtype,
                    name in fixed or value.storage_offset() * value.itemsize % 16 == 0,
                )
            if name.isupper() or name.startswith("num_") or value is None:
                return value
            return isinstance(value, int) and name not in fixed and (value == 1, value % 16 == 0)

        return kernel.__name__, *(
            (name, kind(name, value)) for name, value in self.arguments.items()
        )


class Collector(Launcher):
    def __init__(self, *gpu):
        super().__init__(*gpu)
        self.launches = []

    def __call__(self, kernel, grid, **arguments):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
        self.launches.append(Launch(kernel, grid, arguments))


def collecting(device, architecture=89, multiprocessors=128):
    return TritonKernels(device, Collector(architecture, multiprocessors))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(rows, columns, format, count=1, biased=False):
    shape = PackedShape(rows, columns, Encoding(format=format, rotated=True), biased)
    return shape.view(empty(count * shape.size, dtype=torch.uint8), count)


def layer(kernels, hidden, width, router, activation, tokens, format):
    """Everything but attention. The most demanding variant of a kernel comes first."""
    device, weight = Immediate("meta"), empty(hidden, dtype=torch.float32)
    residual = empty(tokens, hidden, dtype=torch.float32)
    _, x, quantized = kernels.add_norm(residual, empty(tokens, hidden), 1.0, weight, 1e-6)
    columns, biased = BLOCK * blocks(hidden), activation != SWIGLU  # as in gpt-oss
    shapes = (2 * width, columns), (columns, width)
    bank = Bank(*(packed(*shape, format, 9, biased) for shape in shapes), activation)
    bias = empty(router.experts, dtype=torch.float32) if router.bias else None
    scores = Scores(kernels.float_product(x, empty(router.experts, hidden)), router, bias)
    if tokens > 512:
        pairs = SortedPairs.of(*kernels.route(scores), router.experts)
        kernels.add_experts(quantized, pairs, bank, 3, range(8192), empty(tokens, hidden))
    else:
        model = SimpleNamespace(hidden=hidden, router=router)
        task = Task(Lane(device, model, 1, empty(16, dtype=torch.int64)), torch.zeros(1).numpy())
        tables = (empty(16, dtype=kind) for kind in (torch.int32, torch.int64, torch.int32))
        slots, weights = kernels.send(x, scores, Placement(*tables), task)
        kernels.collect(x, x, kernels.experts(quantized, slots, weights, bank), task)
    if not biased:
        kernels.mlp(quantized, bank)
        kernels.gate(x, empty(tokens, 1, dtype=torch.float32), False)
        kernels.gate(x, x, False)
    kernels.linear(kernels.quantize(x, True), packed(129280, hidden, format), torch.float32)


def collect(target):
    """The launches by variant."""
    kernels = collecting(Immediate("meta"), target)
    for widths in LAYERS:
        for format in ("int4", "int8"):
            for tokens in (1, 4096, 64):
                layer(kernels, *widths, tokens, format)
    for format in ("mxfp4", "nvfp4", "trellis2", "trellis3", "trellis4"):
        for tokens in (1, 4096, 64):
            layer(kernels, 4096, 1536, Router(128, 8), SWIGLU, tokens, format)
    streams, bias = empty(1, 4 * 7168, dtype=torch.float32), empty(24, dtype=torch.float32)
    settings = bias[None, None], bias[:3], bias, HyperConnection(4), 1e-6
    kernels.mix_streams(streams, empty(1, 7168), kernels.weigh_streams(streams, *settings)[1])
    attention_launches.collect(kernels)
    floats = partial(empty, dtype=torch.float32)
    for bits in (4, 3, 2):  # the converter's search
        kernels.launch(
            round_panel, (128,), columns=floats(128, 2048), rows=2048, carry=floats(128, 128),
            levels=floats(4096), choices=empty(128, dtype=torch.int8),
            codes=empty(128, dtype=torch.uint8), BITS=bits, SEAM=16,
        )  # fmt: skip
    return {launch.variant: launch for launch in kernels.launch.launches}.values()


class AbsentGpu:
    """Enough of a driver for Triton to bind and specialize arguments as it does at a launch."""

    def __init__(self, target):
        self.get_current_device = lambda: target
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", target, 32)


def build(launch, target):
    """Returns whether it fits."""
    triton.runtime.driver.set_active(AbsentGpu(target))
    compiled = launch.kernel.warmup(grid=(1,), **launch.arguments)
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    shared = compiled.metadata.shared
    print(f"sm_{target} {launch.kernel.__name__} {registers=} {spilled=} {shared=}", flush=True)
    assert compiled.metadata.target.arch == target
    return shared <= SHARED_KB[target] * 1024 and not (spilled and target == 89)


def main():
    by_target = {target: collect(target) for target in SHARED_KB}
    if "--all" in sys.argv:
        jobs = [(launch, target) for target, launches in by_target.items() for launch in launches]
    else:
        kernels = dict.fromkeys(launch.kernel for launch in by_target[89])
        others = cycle(target for target in SHARED_KB if target != 89)
        jobs = [
            (next(launch for launch in by_target[target] if launch.kernel is kernel), target)
            for kernel in kernels
            for target in (89, next(others))
        ]
    failed = [launch.variant for launch, target in jobs if not build(launch, target)]
    sys.exit(f"These spill or need too much shared memory: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
