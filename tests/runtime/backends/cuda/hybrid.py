"""Loads packs on a second device: the simulated one, or with KTPACK_TEST_DEVICE=cuda, a card."""

import os
from contextlib import closing

from ktformats.pack.reader import Pack
from ktformats.pack.weights import PackWeights
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import Pool
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.cuda.driver import CudaDevice
from ktruntime.backends.cuda.loading import best_kernels, load_on
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.loader import PackReader
from ktruntime.backends.reference.backend import ReferenceBackend
from ktruntime.config.options import ModelOptions
from ktruntime.model.recorded import RecordedModel
from ktruntime.model.runner import Capacity
from runtime.backends.cuda.simulated import Immediate, Simulated
from stepping import token_errors

CARD = os.environ.get("KTPACK_TEST_DEVICE")
CAPACITY = Capacity(context=320, pages=12, chunk_size=32)
# Of the median token's logits. The CPU rounds activations to 8 bits and the card does not. That
# flips a few close routes, which in a tiny random model changes those tokens a lot.
BOUND = 0.06


def thread_pool_of(pools):
    cpu = max(os.sched_getaffinity(0))
    return ThreadPool([Pool(node=None, cpus=(cpu,)) for _ in range(pools)])


def triton_device():
    return CudaDevice(CARD) if CARD else Immediate()


def hybrid(pack, slots, device=None, kernels=None, pools=1, capacity=CAPACITY, **options):
    if device is None and CARD:
        device, kernels = CudaDevice(CARD), kernels or best_kernels()
    options = ModelOptions(**{"gpu_prefill_threshold": 0} | options)
    reader, device = PackReader(Pack(pack), check=False), device or Simulated()
    kernels = kernels or PlainKernels()
    return closing(
        load_on(device, kernels, options, capacity, thread_pool_of(pools), reader, slots)
    )


def all_cpu(pack, deferred=0, capacity=CAPACITY):
    pack = Pack(pack)
    ops = CpuBackend(PackReader(pack, check=False), thread_pool_of(1), capacity, 16)
    return closing(RecordedModel(ops, pack.architecture, pack.parts, capacity, deferred))


def reference(pack, deferred=0):
    pack = Pack(pack)
    ops = ReferenceBackend(PackWeights(pack))
    return RecordedModel(ops, pack.architecture, pack.parts, CAPACITY, deferred)


def distance(got, expected):
    """NaN anywhere counts as infinite."""
    errors = token_errors(got, expected)
    return float(errors.median()) if errors.isfinite().all() else float("inf")
