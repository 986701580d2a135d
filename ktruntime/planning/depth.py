"""The time to the first token, and the decode rate, when one sequence fills the context.

Attention, dense matrices and experts each take as long as their bytes or their arithmetic,
whichever is slower. Routing favours no expert.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ktformats.blocks.state import PAGE, Paged
from ktruntime.backends.cpu.memory import page_bytes
from ktruntime.backends.cuda.settings import STREAMED_CHUNK
from ktruntime.config.options import ModelOptions
from ktruntime.planning.gpu_memory import gpu_entry_bytes
from ktruntime.planning.mapping import disk_seconds
from ktruntime.planning.plan import Plan, by_stage
from ktruntime.planning.rates import BUS, Hosts, Rates, gpu_rates


class AtContext(NamedTuple):
    first_token: float  # in seconds, after a prompt as long as the context
    decode_rate: float  # tokens a second, at its end


def at_context(plans: list[Plan], hosts: Hosts, options: ModelOptions) -> AtContext | None:
    """None if some memory's bandwidth is not known."""
    if not all(hosts) or any(plan.gpu and not plan.gpu.info.bandwidth for plan in plans):
        return None
    stages = [Stage(own, host, options) for own, host in zip(by_stage(plans), hosts) if host]
    context = plans[0].context
    longest = min(plan.gpu.step_tokens if plan.gpu else 0 for plan in plans) or options.chunk_size
    # When each stage has finished its latest step. A prompt's steps follow each other through them.
    ends = [0.0] * len(stages)
    for start, tokens in _steps(0, context, longest):
        ready = 0.0
        for index, stage in enumerate(stages):
            ready = ends[index] = max(ready, ends[index]) + stage.prefill(start, tokens)
    return AtContext(ends[-1], 1 / sum(stage.step(context - 1, 1) for stage in stages))


def _steps(start: int, tokens: int, size: int) -> Iterator[tuple[int, int]]:
    return ((start + done, min(size, tokens - done)) for done in range(0, tokens, size))


def _products(rates: Rates, size: float, counts: Counter[str], tokens: float) -> float:
    """Seconds for weights of `size` bytes, with `counts` multiplications for each token."""
    arithmetic = sum(2 * count / rates.products[format] for format, count in counts.items())
    return max(size / rates.bandwidth, tokens * arithmetic)


class Stage(NamedTuple):
    """Its methods give seconds. The ranks share the host's rates, and wait for the slowest GPU."""

    plans: list[Plan]
    host: Rates
    options: ModelOptions

    def prefill(self, start: int, tokens: int) -> float:
        size = min(tokens, self.options.chunk_size)  # the middle chunk stands for all
        chunks = tokens / size * self.step(start + (tokens - size) // 2, size)
        if not all(plan.gpu and plan.gpu.step_tokens for plan in self.plans):
            return chunks
        streamed = max(self._streamed(plan, start, tokens) for plan in self.plans)
        streamed += disk_seconds(self.plans, tokens)
        if (threshold := self.options.gpu_prefill_threshold) == "auto":
            return min(chunks, streamed)
        return streamed if tokens >= int(threshold) else chunks

    def step(self, start: int, tokens: int) -> float:
        """One that is not streamed."""
        host, before, beside, on_cpu = self.host, 0.0, 0.0, 0.0
        for plan in self.plans:
            held, gpu = plan.footprint, plan.gpu
            resident = gpu.experts / max(1, held.expert_count) if gpu else 0
            on_cpu += (1 - resident) * self._experts(plan, host, tokens)
            if not gpu:
                on_cpu += self._dense(plan, host, start, tokens)
                continue
            rates, moved = gpu_rates(gpu.info), held.mlp_bytes(gpu.cpu_mlps)
            share = moved / held.dense
            on_cpu += _products(host, moved, held.dense_products, share * tokens)
            before = max(before, self._dense(plan, rates, start, tokens, 1 - share))
            beside = max(beside, resident * self._experts(plan, rates, tokens))
        return before + max(beside, on_cpu + disk_seconds(self.plans, tokens))

    def _streamed(self, plan: Plan, start: int, tokens: int) -> float:
        held, gpu = plan.footprint, plan.gpu
        assert gpu
        rates, chunks = gpu_rates(gpu.info), list(_steps(start, tokens, STREAMED_CHUNK))
        bus = min(gpu.info.bus or BUS, self.host.bandwidth / len(self.plans))
        dense = sum(self._dense(plan, rates, *chunk) for chunk in chunks)
        mlps = len(chunks) * held.mlp_bytes(gpu.cpu_mlps) / bus
        absent = held.experts() * (1 - gpu.experts / max(1, held.expert_count))
        # During a layer's attention, the bus can work only until the ring is full.
        hidden = min(dense, len(held.expert_sizes) * gpu.buffers.ring / bus)
        return dense + mlps + max(absent / bus - hidden, self._experts(plan, rates, tokens))

    def _experts(self, plan: Plan, rates: Rates, tokens: int) -> float:
        held, router = plan.footprint, plan.footprint.model.router
        used = 1 - (1 - router.top_k / router.experts) ** tokens
        return _products(rates, used * held.experts(), held.expert_products, tokens)

    def _dense(self, plan: Plan, rates: Rates, start: int, tokens: int, share: float = 1) -> float:
        """Attention, and that share of the dense matrices."""
        held = plan.footprint
        seconds = share * _products(rates, held.dense, held.dense_products, tokens)
        for mixer, layers in held.mixers.items():
            work = mixer.work(start, tokens)
            size = sum(
                n * self._entry_bytes(shape) for n, shape in zip(work.entries, mixer.state())
            )
            size += 2 * mixer.recurrent.size if mixer.recurrent else 0
            seconds += layers * max(
                size / rates.bandwidth, 2 * work.multiplications / rates.attention
            )
        return seconds

    def _entry_bytes(self, shape: Paged) -> int:
        bits = self.options.kv_bits
        if self.plans[0].gpu:
            return gpu_entry_bytes(shape, bits)
        return sum(page_bytes(shape, bits)) // PAGE
