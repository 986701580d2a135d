"""What all parts of the back end share."""

import torch
from torch import Tensor

from ktformats.codecs.tiles import hadamard
from ktruntime.backends.cuda.device import Device
from ktruntime.backends.cuda.operands import Kernels


class GpuContext:
    def __init__(self, device: Device, kernels: Kernels) -> None:
        self.device, self.kernels = device, kernels
        self.hadamard = device.upload(torch.from_numpy(hadamard()))
        # About the step that is being queued:
        self.span = 0  # above every position
        self.padding: Tensor | None = None  # which rows only fill up a graph
        self.streaming = False
