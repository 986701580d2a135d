"""How fast a host and a GPU read and multiply: measured, stated or assumed.

Arithmetic is in operations a second, two for each multiplication.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ktformats.codecs import CODECS
from ktruntime.hardware.machine import GB, TERA, Gpu, read_hardware
from ktruntime.planning.mapping import DISK
from ktruntime.planning.plan import Plan
from ktruntime.planning.speed import measure_bandwidth, stated_bandwidth

CORE_PRODUCTS, CORE_ATTENTION = 300 * GB, 150 * GB  # about a server core with AVX-512 VNNI
# Rated BF16 operations for each byte of bandwidth: 138 on an L20, 153 on an A100, 164 on a 4090.
TENSOR_RATIO = 150
TENSOR_SHARE = 0.5  # of the rated peak, that kernels are taken to reach
BUS = 25 * GB  # what PCIe 4.0 x16 delivers


class Rates(NamedTuple):
    """Of one GPU, or of all the threads of a stage."""

    bandwidth: float
    products: Mapping[str, float]  # by the weights' format
    attention: float
    assumed: tuple[str, ...] = ()  # what was neither measured nor stated, in words


Hosts = Sequence[Rates | None]  # for each stage; None if its bandwidth is not known


def _by_format(quantized: float, plain: float) -> dict[str, float]:
    return {name: quantized if codec.quantized else plain for name, codec in CODECS.items()}


def stated_rates(stage: list[Plan]) -> Rates | None:
    hardware, pools = stage[0].hardware, [pool for plan in stage for pool in plan.pools]
    if not (bandwidth := stated_bandwidth(hardware, pools)):
        return None
    threads, assumed = sum(len(pool.cpus) for pool in pools), []
    if not hardware.core_products:
        assumed.append(f"{CORE_PRODUCTS // GB} GOP/s a core in products")
    if not hardware.core_attention and not stage[0].gpu:
        assumed.append(f"{CORE_ATTENTION // GB} GOP/s a core in attention")
    products = threads * (hardware.core_products or CORE_PRODUCTS)
    attention = threads * (hardware.core_attention or CORE_ATTENTION)
    return Rates(bandwidth, _by_format(products, attention), attention, tuple(assumed))


def measured_rates(stage: list[Plan]) -> Rates | None:
    pools = [pool for plan in stage for pool in plan.pools]
    if not (bandwidth := measure_bandwidth(read_hardware(), pools)):
        return None
    from ktruntime.planning.arithmetic import measure_arithmetic

    return Rates(bandwidth, *measure_arithmetic(stage[0], pools))


def gpu_rates(gpu: Gpu) -> Rates:
    """Integer weights run in INT8, which tensor cores multiply twice as fast as BF16."""
    assert gpu.bandwidth
    rated = gpu.tensor_rate or TENSOR_RATIO * gpu.bandwidth
    guess = "" if gpu.tensor_rate else ", a rate guessed from its bandwidth"
    assumed = f"{TENSOR_SHARE:.0%} of {rated / TERA:,.0f} TFLOPS on the {gpu.name}{guess}"
    reached = TENSOR_SHARE * rated
    floats = {name: reached for name, codec in CODECS.items() if codec.factors}  # FP4 runs in BF16
    return Rates(gpu.bandwidth, _by_format(2 * reached, reached) | floats, reached, (assumed,))


def assumptions(plans: list[Plan], hosts: Hosts) -> list[str]:
    gpus = [plan.gpu for plan in plans if plan.gpu]
    devices = [*filter(None, hosts), *(gpu_rates(gpu.info) for gpu in gpus)]
    assumed = [text for rates in devices for text in rates.assumed]
    if any(gpu.step_tokens and not gpu.info.bus for gpu in gpus):
        assumed.append(f"a bus of {BUS // GB} GB/s")
    if any(plan.mapped and not plan.hardware.disk for plan in plans):
        assumed.append(f"a disk of {DISK // GB} GB/s")
    return list(dict.fromkeys(assumed))
