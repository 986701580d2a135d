"""Checks the GPU's kernels at start, and falls back to plain torch or refuses to start."""

import logging
from collections.abc import Callable

import torch

from ktformats.blocks.state import PAGE
from ktformats.errors import KtError
from ktruntime.backends.cuda.backend import GpuBackend
from ktruntime.backends.cuda.operands import KernelError
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.loader import PackReader
from ktruntime.backends.self_check import MOST_TOKENS, PAGES, TOKENS, SelfCheck
from ktruntime.model.communicator import Communicator

log = logging.getLogger(__name__)

EXPERT_BOUND = 0.05


def check_kernels(ops: GpuBackend, comm: Communicator, rehearse: Callable[[], None]) -> None:
    """`rehearse` must run without an error."""
    pack, gpu = ops.reader.pack, ops.gpu
    check = SelfCheck(pack, ops.kv_bits, EXPERT_BOUND)
    slots = {part.name: [part.tensors["down"].first_held_expert] for part in check.expert_parts}

    def small(residents: dict[str, list[int]]) -> GpuBackend:
        return GpuBackend(
            ops.host, PackReader(pack, check=False), len(PAGES), ops.kv_bits, residents
        )

    # Whether experts are streamed, and the comparison. Kernels have other tiles for each count.
    comparisons = [
        (False, check.load(small({name: [] for name in slots}), check.experts, [1])),
        (False, check.load(small(slots), check.probes, [1, TOKENS])),
        (True, check.load(small(slots), check.experts, [MOST_TOKENS])),
    ]

    def compare() -> str | None:
        with ops.host.running():
            for streaming, first_fault in comparisons:
                gpu.streaming, gpu.span = streaming, len(PAGES) * PAGE
                if fault := first_fault():
                    return fault
        return None

    if (name := gpu.kernels.name) != PlainKernels.name:
        found = comm.any_problem(_attempt(compare)) or comm.any_problem(_attempt(rehearse))
        if found is None:
            return
        log.warning("Using plain torch, which is much slower. %s failed: %s", name, found)
        gpu.kernels = PlainKernels()
    if found := compare():
        raise KtError(f"The self-check failed: {found}. Use --device cpu, and `ktruntime doctor`.")


def _attempt(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever it is, plain torch may do without it
        cause = error.__cause__ if isinstance(error, KernelError) else error
        return f"{type(cause).__name__}: {cause}"
