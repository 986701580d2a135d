"""A shared expert or dense MLP for which the GPU has no room."""

import torch
from torch import Tensor

from ktruntime.backends.cuda.context import GpuContext
from ktruntime.backends.cuda.host_experts import HostExperts
from ktruntime.backends.cuda.operands import Placement
from ktruntime.model.backend import Routing, Wait


class HostMlp:
    """The CPU runs it as a layer of one expert, which every token chooses with weight 1."""

    def __init__(self, gpu: GpuContext, host: HostExperts) -> None:
        self.gpu, self.host, upload = gpu, host, gpu.device.upload
        ids = torch.full_like(host.host.lanes[0].routing.ids, -1)
        ids[:, 0] = 0
        self._routing = Routing(upload(ids), upload(torch.ones(ids.shape)))
        self._table = upload(torch.tensor([-1, -1]).int())
        self._counts = gpu.device.zeros((2,), torch.int64)

    def __call__(self, x: Tensor) -> Wait:
        gpu, kernels = self.gpu, self.gpu.kernels
        if gpu.streaming:
            # Copying it for each chunk takes little time, and no memory during attention.
            bank = self.host.bank(gpu.device.empty((self.host.size,), torch.uint8), 1)
            self.host.copy(0, bank, 0)
            out = kernels.mlp(gpu.quantized(x, self.host.rotated), bank)[:, : x.shape[1]]
            return lambda: out
        routing, task = Routing(*(each[: len(x)] for each in self._routing)), self.host.task(len(x))
        kernels.send(x, routing, Placement(self._table, self._counts, gpu.real_rows), task)
        return lambda: kernels.collect(x, None, None, task)
