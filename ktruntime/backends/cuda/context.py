"""What all parts of the back end share."""

import torch
from torch import Tensor

from ktformats.codecs.tiles import hadamard
from ktruntime.backends.cuda.device import CudaDevice
from ktruntime.backends.cuda.plain import PlainKernels


class GpuContext:
    def __init__(self, device: CudaDevice, kernels: PlainKernels) -> None:
        self.device, self.kernels = device, kernels
        self.hadamard = device.upload(torch.from_numpy(hadamard()))
        # About the step that is being queued:
        self.span = 0  # above every position
        self.padding: Tensor | None = None  # which rows only fill up a graph
        self.streaming = False
