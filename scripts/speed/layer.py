"""One MoE layer against the machine's limits and against kt-kernel."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch

from ktformats.pack.reader import Pack
from ktkernels.isa import KernelSet
from ktkernels.threads.bandwidth import LEAST_BYTES, BandwidthProbe
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import deal_threads, read_topology
from ktruntime.backends.cpu.experts import CpuExperts
from ktruntime.backends.cpu.recorder import Recorder
from ktruntime.backends.loader import PackReader
from ktruntime.model.backend import Routing
from ktruntime.planning.footprint import Footprint
from speed.common import Peer, Row, in_turns
from speed.peak import PeakProbe
from synthetic import Mxfp4Source, Nvfp4Source, one_moe_layer, synthetic_pack

TOP_K = 8
KT_BATCHES = 1, 4, 32, 512
TOKENS_AN_EXPERT = 16, 256
OTHER_CODECS = {
    "MXFP4": {"source": Mxfp4Source},
    "NVFP4": {"source": Nvfp4Source},
    "trellis3": {"to": "trellis3"},
}


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    width: int
    experts: int

    def pack(self, folder: Path, bits: int) -> Path:
        config = one_moe_layer(self.hidden, self.width, self.experts, TOP_K)
        return synthetic_pack(folder / f"{self.name}-layer-{bits}", config, f"amxint{bits}")


SHAPES = Shape("Qwen3-30B", 2048, 768, 128), Shape("DeepSeek", 7168, 2048, 96)


class TimedLayer:
    """The routed experts of a pack's first layer."""

    def __init__(
        self, folder: Path, threads: int | None, tokens: int, kernels: KernelSet | None = None
    ) -> None:
        pack, self.thread_pool = Pack(folder), ThreadPool(deal_threads(read_topology(), threads))
        reader, recorder = PackReader(pack, check=False), Recorder(self.thread_pool, kernels)
        self.model, self.kernels, part = (
            pack.architecture,
            recorder.kernels,
            pack.parts["layer-000"],
        )
        self.expert_bytes = Footprint.of_pack(pack).expert_sizes[0]
        self.experts = CpuExperts(recorder, reader, part)
        reader.read()
        self.x, routes = torch.randn(tokens, self.model.hidden), (tokens, self.model.router.top_k)
        self.routing = Routing(torch.zeros(routes, dtype=torch.int32), torch.rand(routes))
        self.replay = recorder.record(lambda _: self.experts.submit(self.x, self.routing)(), tokens)

    def seconds(self, tokens: int) -> float:
        """The median of some calls, each with new uniform routing."""
        times, scores = [], torch.rand(calls(tokens), tokens, self.model.router.experts)
        for ids in scores.topk(self.model.router.top_k).indices.numpy():
            self.routing.ids.numpy()[:tokens] = ids
            began = time.perf_counter()
            self.replay(tokens)
            times.append(time.perf_counter() - began)
        return median(times)

    def close(self) -> None:
        self.thread_pool.close()


def calls(tokens: int) -> int:
    return max(1, 40 // tokens)


def layer_rows(
    label: str,
    layer: TimedLayer,
    bits: int,
    rounds: int,
    loads: Sequence[int] = TOKENS_AN_EXPERT,
    swept: int = LEAST_BYTES,
) -> Iterator[Row]:
    """One token, and then each load. The bandwidth is that of reading `swept` bytes."""
    model, router = layer.model, layer.model.router
    memory = BandwidthProbe(layer.thread_pool, swept)
    seconds, bandwidth = in_turns(rounds, partial(layer.seconds, 1), memory.measure)
    rate = router.top_k * layer.expert_bytes / seconds / 1e9
    yield Row(f"{label}, 1 token", rate, "read bandwidth", bandwidth / 1e9, "GB/s")
    peak = PeakProbe(layer.thread_pool, layer.kernels.name, bits)
    for each in loads:
        timed = partial(layer.seconds, each * router.experts // router.top_k)
        seconds, bandwidth, most = in_turns(rounds, timed, memory.measure, peak.measure)
        operations = 2 * each * 3 * model.hidden * model.moe.width  # of one expert
        limit = min(most, bandwidth * operations / layer.expert_bytes)
        bound = "roofline (arithmetic)" if limit == most else "roofline (memory)"
        rate = router.experts * operations / seconds / 1e9
        yield Row(f"{label}, {each} tokens an expert", rate, bound, limit / 1e9, "GOP/s")


def against_limits(folder: Path, threads: int | None, rounds: int) -> Iterator[Row]:
    for shape in SHAPES:
        tokens = max(TOKENS_AN_EXPERT) * shape.experts // TOP_K
        for bits in (4, 8):
            with closing(TimedLayer(shape.pack(folder, bits), threads, tokens)) as layer:
                yield from layer_rows(f"{shape.name} layer, INT{bits}", layer, bits, rounds)


def codecs_against_int4(folder: Path, threads: int | None, rounds: int) -> Iterator[Row]:
    shape = Shape("DeepSeek-16", 7168, 2048, 16)
    config = one_moe_layer(shape.hidden, shape.width, shape.experts, TOP_K)
    batches = {f"{each} tokens an expert": each * shape.experts // TOP_K for each in (16, 128)}
    for name, how in OTHER_CODECS.items():
        pack = synthetic_pack(folder / f"{shape.name}-layer-{name}", config, **how)
        with (
            closing(TimedLayer(pack, threads, max(batches.values()))) as layer,
            closing(TimedLayer(shape.pack(folder, 4), threads, max(batches.values()))) as int4,
        ):
            yield from layer_rows(f"DeepSeek layer, {name}", layer, 4, rounds, loads=())
            for load, batch in ({"1 token": 1} | batches).items():
                pair = in_turns(rounds, partial(layer.seconds, batch), partial(int4.seconds, batch))
                label = f"DeepSeek layer, {name}, {load}"
                yield Row(label, 1e3 * pair[0], "INT4", 1e3 * pair[1], "ms")


def against_kt_kernel(folder: Path, python: str, rounds: int, versions: set[str]) -> Iterator[Row]:
    for shape in SHAPES:
        for bits in (4, 8):
            sizes = shape.hidden, shape.width, shape.experts, TOP_K, bits
            with (
                closing(Peer(python, "kt-kernel", *sizes)) as peer,
                closing(TimedLayer(shape.pack(folder, bits), 1, max(KT_BATCHES))) as layer,
            ):
                versions.add(peer.version)

                def theirs(tokens: int, peer: Peer = peer) -> float:
                    return median(peer("seconds", tokens, calls(tokens)))

                for tokens in KT_BATCHES:
                    pair = in_turns(rounds, partial(layer.seconds, tokens), partial(theirs, tokens))
                    label = f"{shape.name} layer, INT{bits}, 1 thread, batch of {tokens}"
                    yield Row(label, 1e3 * pair[0], "kt-kernel", 1e3 * pair[1], "ms")
