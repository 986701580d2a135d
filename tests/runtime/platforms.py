"""Machines to load on in place of this one."""

from dataclasses import replace
from functools import partial
from unittest import mock

import ktruntime
from ktkernels.isa import choose_kernels
from ktruntime import loading
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.hardware.machine import Gpu, read_hardware
from ktruntime.loading import Platform
from runtime.backends.cuda.simulated import Simulated


def four_gpus(_):
    return read_hardware((Gpu("simulated", 8 << 30),) * 4)


def one_gpu(_):
    return read_hardware((Gpu("simulated", 8 << 30),))


def open_simulated(_):
    return (device := Simulated()), PlainKernels(device)


SIMULATED_GPU = Platform(one_gpu, open_simulated)


def unchecked(platform, kernels=None):
    """With these CPU kernels, or the best, and without their self-check."""
    return replace(platform, cpu_kernels=lambda *_: kernels or choose_kernels())


def load_on(platform, pack, **options):
    """`ktruntime.load`, whose public signature has no platform."""
    with mock.patch.object(loading, "load_model", partial(loading.load_model, platform=platform)):
        return ktruntime.load(pack, **options)
