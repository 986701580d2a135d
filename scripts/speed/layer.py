"""One MoE layer against the machine's limits and against kt-kernel."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch

from ktformats.pack.reader import Pack
from ktkernels.threads.bandwidth import BandwidthProbe
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import deal_threads, read_topology
from ktruntime.backends.cpu.experts import CpuExperts
from ktruntime.backends.cpu.recorder import Recorder
from ktruntime.backends.loader import PackReader
from ktruntime.model.backend import Routing
from ktruntime.planning.footprint import Footprint
from speed.common import Peer, Row, in_turns
from speed.peak import PeakProbe
from synthetic import one_moe_layer, synthetic_pack

TOP_K = 8
KT_TARGETS = {1: 1.2, 4: 1.5, 32: 1.5, 512: 2.0}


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
    def __init__(self, pack: Path, shape: Shape, threads: int | None, tokens: int) -> None:
        self.shape, self.thread_pool = shape, ThreadPool(deal_threads(read_topology(), threads))
        reader, recorder = PackReader(Pack(pack), check=False), Recorder(self.thread_pool)
        self.expert_bytes = Footprint.of_pack(reader.pack).expert_sizes[0]
        self.experts = CpuExperts(recorder, reader, reader.pack.parts["layer-000"])
        reader.read()
        self.x, topk_weights = torch.randn(tokens, shape.hidden), torch.rand(tokens, TOP_K)
        self.routing = Routing(torch.zeros(tokens, TOP_K, dtype=torch.int32), topk_weights)
        self.replay = recorder.record(lambda _: self.experts.submit(self.x, self.routing)(), tokens)

    def seconds(self, tokens: int) -> float:
        """The median of some calls, each with new uniform routing."""
        times, routes = (
            [],
            torch.rand(calls(tokens), tokens, self.shape.experts).topk(TOP_K).indices,
        )
        for ids in routes.numpy():
            self.routing.ids.numpy()[:tokens] = ids
            began = time.perf_counter()
            self.replay(tokens)
            times.append(time.perf_counter() - began)
        return median(times)

    def close(self) -> None:
        self.thread_pool.close()


def calls(tokens: int) -> int:
    return max(1, 40 // tokens)


def against_limits(folder: Path, threads: int | None, rounds: int) -> Iterator[Row]:
    for shape in SHAPES:
        for bits in (4, 8):
            label, per_token = f"{shape.name} layer, INT{bits}", shape.experts // TOP_K
            with closing(
                TimedLayer(shape.pack(folder, bits), shape, threads, 256 * per_token)
            ) as layer:
                memory, peak = BandwidthProbe(layer.thread_pool), PeakProbe(layer.thread_pool, bits)
                seconds, bandwidth = in_turns(rounds, partial(layer.seconds, 1), memory.measure)
                rate = TOP_K * layer.expert_bytes / seconds / 1e9
                yield Row(
                    f"{label}, 1 token", rate, "read bandwidth", bandwidth / 1e9, "GB/s", 0.85
                )
                for each in (16, 256):
                    timed = partial(layer.seconds, each * per_token)
                    seconds, bandwidth, most = in_turns(rounds, timed, memory.measure, peak.measure)
                    operations = 2 * each * 3 * shape.hidden * shape.width  # of one expert
                    limit = min(most, bandwidth * operations / layer.expert_bytes)
                    bound = "roofline (arithmetic)" if limit == most else "roofline (memory)"
                    rate = shape.experts * operations / seconds / 1e9
                    yield Row(
                        f"{label}, {each} tokens an expert", rate, bound, limit / 1e9, "GOP/s", 0.7
                    )


def against_kt_kernel(folder: Path, python: str, rounds: int, versions: set[str]) -> Iterator[Row]:
    for shape in SHAPES:
        for bits in (4, 8):
            sizes = shape.hidden, shape.width, shape.experts, TOP_K, bits
            with (
                closing(Peer(python, "kt-kernel", *sizes)) as peer,
                closing(TimedLayer(shape.pack(folder, bits), shape, 1, max(KT_TARGETS))) as layer,
            ):
                versions.add(peer.version)

                def theirs(tokens: int, peer: Peer = peer) -> float:
                    return median(peer("seconds", tokens, calls(tokens)))

                for tokens, target in KT_TARGETS.items():
                    pair = in_turns(rounds, partial(layer.seconds, tokens), partial(theirs, tokens))
                    label = f"{shape.name} layer, INT{bits}, 1 thread, batch of {tokens}"
                    yield Row(label, 1e3 * pair[0], "kt-kernel", 1e3 * pair[1], "ms", target)
