"""Second devices that need no GPU.

The simulated one keeps its tensors apart from the host's, and runs its streams only when it is
made to. Until then a result is NaN, so a missing wait gives a wrong answer every time.
"""

import threading
from collections import deque
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import torch

from ktformats.codecs.tiles import BLOCK, blocks
from ktkernels.threads import tasks
from ktruntime.backends.cuda import plain
from ktruntime.backends.cuda.device import CudaDevice
from ktruntime.backends.cuda.operands import Quantized

aten = torch.ops.aten
DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Immediate(CudaDevice):
    """The host itself, for Triton's interpreter; or `meta`."""

    architecture, multiprocessors = 89, 4

    def __init__(self, name="cpu"):
        self.name, self.registered, self.graphs = name, [], []

    def empty(self, shape, dtype=torch.float32):
        return torch.empty(tuple(shape), dtype=dtype, device=self.name)

    def pinned(self, shape, dtype=torch.float32):
        return torch.full(tuple(shape), torch.nan if dtype.is_floating_point else 0, dtype=dtype)

    def reserve(self, size):
        self.reserved = size

    def register(self, spans):
        self.registered += spans

    def active(self):
        return nullcontext()

    copying = active

    def call(self, function, argument):
        function(argument)

    def mark(self):
        return None

    def wait(self, event):
        pass

    synchronize = wait

    def capture(self, function):
        raise RuntimeError("this device has no graphs")

    def release_graphs(self):
        self.graphs = []

    def close(self):
        self.release_graphs()


def mapped(function, values):
    """Over the tensors among them. torch's pytree would take most of a test's time."""
    if isinstance(values, torch.Tensor):
        return function(values)
    if type(values) in (list, tuple):
        return type(values)([mapped(function, each) for each in values])
    return values


def leaves(values):
    mapped((found := []).append, values)
    return found


def unwrapped(tensor):
    return tensor.memory if type(tensor) is Remote else tensor


@cache
def traits(op):
    """Whether it makes the host wait, changes its input, and gives a view."""
    view = op.is_view or op is aten._unsafe_view.default
    return bool(DATA_DEPENDENT & set(op.tags)), op._schema.is_mutable, view


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, memory, owner):
        self = torch.Tensor._make_wrapper_subclass(
            cls, memory.shape, memory.stride(), memory.storage_offset(), dtype=memory.dtype
        )
        self.memory, self.owner = memory, owner
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, copies, (waits, mutates, view) = kwargs or {}, op is aten.copy_.default, traits(op)
        tensors = leaves([*args, *kwargs.values()])
        owner = next(t.owner for t in tensors if type(t) is Remote)
        crosses = any(type(t) is not Remote and (copies or t.ndim) for t in tensors)
        if crosses and not copies:
            raise RuntimeError(f"{op} mixes devices")
        if waits and (
            op is not aten.index.Tensor or any(t.dtype == torch.bool for t in tensors[1:])
        ):
            raise RuntimeError(f"{op} makes the host wait for the device")
        own, named = mapped(unwrapped, args), {k: mapped(unwrapped, v) for k, v in kwargs.items()}
        if mutates:
            with owner.lock:
                owner.queue(lambda: op(*own, **named))
                if crosses and not (args[2:] and args[2]):
                    owner.finish()
            return kwargs.get("out", args[0])
        result = op(*own, **named)  # on stale values, for the shapes
        if not view:
            outputs = leaves(result)
            for output in outputs:
                output.fill_(torch.nan if output.is_floating_point() else 0)

            def compute():
                for output, values in zip(outputs, leaves(op(*own, **named))):
                    output.copy_(values)

            owner.queue(compute)
        return mapped(lambda t: Remote(t, owner), result)


stepwise_product, stepwise_quantize = plain.product, plain.PlainKernels.quantize


def product(x, matrices, which):
    if type(x.codes) is not Remote:
        return stepwise_product(x, matrices, which)
    out = x.codes.owner.empty((len(x.codes), matrices.rows))
    matrices = replace(matrices, codes=matrices.codes.memory, scales=matrices.scales.memory)
    x, which = x._make(map(unwrapped, x)), unwrapped(which)
    out.owner.queue(lambda: out.memory.copy_(stepwise_product(x, matrices, which)))
    return out


def quantize(kernels, x, rotated, gated=None):
    if type(x) is not Remote:
        return stepwise_quantize(kernels, x, rotated, gated)
    device, units = x.owner, blocks(x.shape[1] // (2 if gated else 1))
    codes, scales = device.empty((len(x), units * BLOCK), torch.int8), device.empty((len(x), units))
    on_host = SimpleNamespace(_hadamard=kernels._hadamard.memory)

    def compute():
        result = stepwise_quantize(on_host, x.memory, rotated, gated)
        codes.memory.copy_(result.codes)
        scales.memory.copy_(result.scales)

    device.queue(compute)
    return Quantized(codes, scales, rotated)


# Each counts as one kernel. Step by step, they would be most of the simulated device's work.
plain.product, plain.PlainKernels.quantize = product, quantize


class Stream:
    def __init__(self):
        self.work, self.done = deque(), 0


class Simulated(Immediate):
    """With `hasty`, the copy stream and the CPU's tasks run as early as they may, not as late."""

    def __init__(self, hasty=False):
        super().__init__()
        self.hasty, self.lock = hasty, threading.RLock()
        self.current = self.main = Stream()
        self.copies, self.held = Stream(), deque()
        self.captures = self.replays = self.most_in_flight = 0
        self.in_flight = set()

    def queue(self, work):
        self.current.work.append(work)

    def empty(self, shape, dtype=torch.float32):
        return Remote(self.pinned(shape, dtype), self)

    @contextmanager
    def copying(self):
        self.current = self.copies
        yield
        self.current = self.main

    def call(self, function, task):
        assert function in (tasks.submit, tasks.wait)
        self.queue(lambda: self._submit(task) if function is tasks.submit else self._wait(task))

    def _submit(self, task):
        self.in_flight.add(id(task))
        self.most_in_flight = max(self.most_in_flight, len(self.in_flight))
        if self.hasty:
            tasks.submit(task)
        else:
            self.held.append(task)

    def _wait(self, task):
        while any(each is task for each in self.held):
            tasks.submit(self.held.popleft())
        tasks.wait(task)
        self.in_flight.discard(id(task))

    def mark(self):
        return self.current, self.current.done + len(self.current.work)

    def wait(self, event):
        self.queue(event)

    def _advance(self, stream):
        work = stream.work.popleft()
        self.synchronize(work) if isinstance(work, tuple) else work()
        stream.done += 1

    def synchronize(self, event):
        stream, count = event
        assert self.current in (self.main, self.copies), "a graph cannot wait for the device"
        while stream.done < count:
            while self.hasty and stream is self.main and self._may_copy():
                self._advance(self.copies)
            self._advance(stream)

    def _may_copy(self):
        first = self.copies.work[0] if self.copies.work else None
        return first[0].done >= first[1] if isinstance(first, tuple) else first is not None

    def capture(self, function):
        self.current = graph = Stream()
        try:
            result = function()
        finally:
            self.current = self.main
        self.captures += 1
        self.graphs.append(graph)

        def replay():
            assert graph in self.graphs, "this graph has been released"
            self.replays += 1
            self.main.work.extend(graph.work)

        return replay, result
