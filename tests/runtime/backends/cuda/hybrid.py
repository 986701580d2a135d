"""Loads packs on a second device: the simulated one, or with KTPACK_TEST_DEVICE=cuda, a GPU."""

import os
from contextlib import closing
from dataclasses import replace
from functools import cache

import pytest

from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import Pool
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.cuda.device import CudaDevice
from ktruntime.backends.cuda.loading import best_kernels, load_on_gpu
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.cuda.self_check import check_kernels
from ktruntime.backends.loader import PackReader
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.config.options import ModelOptions
from ktruntime.model.inputs import Capacity
from ktruntime.model.runner import ModelRunner
from ktruntime.planning.gpu_memory import gpu_settings
from runtime.backends.cuda.simulated import Immediate, Simulated
from stepping import run, token_errors

REAL_GPU = os.environ.get("KTPACK_TEST_DEVICE")
CAPACITY = Capacity(context=320, pages=12, chunk_size=32, slots=6)
# Of the median token's logits. The CPU and the GPU round activations differently. That
# flips a few close routes, which in a tiny random model changes those tokens a lot.
BOUND = 0.06


def thread_pool_of(pools):
    cpu = max(os.sched_getaffinity(0))
    return ThreadPool([Pool(node=None, cpus=(cpu,)) for _ in range(pools)])


def triton_device():
    return CudaDevice(REAL_GPU) if REAL_GPU else Immediate()


def triton_kernels():
    pytest.importorskip("runtime.backends.cuda.interpreter")
    return best_kernels(triton_device())


def plain_kernels():
    return PlainKernels(triton_device())


def unqueued(pack, slots, **options):
    """For tests that are not about streams or graphs, whose simulation takes long."""
    return hybrid(pack, slots, None if REAL_GPU else Immediate(), cuda_graphs=False, **options)


def hybrid(pack, *arguments, **options):
    return closing(load_hybrid(Pack(pack), *arguments, **options))


def load_hybrid(
    pack, slots, device=None, kernels=None, pools=1, capacity=CAPACITY, mtp=None, ring=0, **options
):
    """The self-check runs only with `check=True`, since it is slow on a simulated device."""
    if not callable(check := options.pop("check", REAL_GPU)):
        check = check_kernels if check else lambda *_: None
    if device is None and REAL_GPU:
        device = CudaDevice(REAL_GPU)
        kernels = kernels or best_kernels(device)
    options = ModelOptions(
        **{"gpu_prefill_threshold": 0, "chunk_size": capacity.chunk_size} | options
    )
    settings = gpu_settings(pack.architecture, options, slots, 1)
    settings = replace(settings, ring_bytes=ring or settings.ring_bytes)
    rest = capacity, thread_pool_of(pools), PackReader(pack, check=False), mtp
    device = device or Simulated()
    return load_on_gpu(device, kernels or PlainKernels(device), settings, *rest, check=check)


def all_cpu(pack, deferred=0, capacity=CAPACITY):
    pack = Pack(pack)
    ops = CpuBackend(PackReader(pack, check=False), thread_pool_of(1), capacity, 16)
    return closing(ModelRunner(ops, pack.architecture, pack.parts, capacity, deferred))


@cache
def _cpu_logits(pack, ids, deferred):
    with all_cpu(pack, deferred) as model:
        return run(model, ids)


def cpu_logits(pack, ids, deferred=0):
    return _cpu_logits(pack, tuple(ids), deferred)


def reference(pack, deferred=0):
    pack = Pack(pack)
    ops = ReferenceBackend(PackWeights(pack))
    return ModelRunner(ops, pack.architecture, pack.parts, CAPACITY, deferred)


def distance(got, expected):
    """NaN anywhere counts as infinite."""
    errors = token_errors(got, expected)
    return float(errors.median()) if errors.isfinite().all() else float("inf")
