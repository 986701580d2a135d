"""Times prefill and decode on real text."""

import time
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from ktformats.errors import KtError
from ktformats.pack import Pack
from ktkernels.bandwidth import read_bandwidth
from ktruntime.model import Model, load_model
from ktruntime.model.cpu.backend import CpuBackend
from ktruntime.options import ModelOptions
from ktruntime.planning.footprint import Footprint
from ktruntime.sample_text import sample_ids
from ktruntime.step import PAGE, Segment


@dataclass(frozen=True)
class Workload:
    prompt: int
    generate: int
    batch: int = 1

    @property
    def length(self) -> int:
        return self.prompt + self.generate

    def pages(self, sequence: int) -> range:
        count = -(-self.length // PAGE)
        return range(sequence * count, (sequence + 1) * count)

    def texts(self, pack: Pack) -> list[list[int]]:
        """Different ones, so that the sequences of a batch do not share their experts."""
        ids = sample_ids(pack, self.batch * self.length)
        return [ids[i * self.length : (i + 1) * self.length] for i in range(self.batch)]


def prefill_rate(model: Model, work: Workload, texts: list[list[int]]) -> float:
    began = time.perf_counter()
    for sequence, text in enumerate(texts):
        for start in range(0, work.prompt, model.chunk_size):
            stop = min(start + model.chunk_size, work.prompt)
            model.step(
                [Segment(text[start:stop], start, work.pages(sequence), stop == work.prompt)]
            )
    return work.batch * work.prompt / (time.perf_counter() - began)


def decode_rate(model: Model, work: Workload, texts: list[list[int]]) -> float:
    """Goes on from the prefilled prompts with the texts' own tokens, as llama-bench does."""
    began = time.perf_counter()
    for at in range(work.prompt, work.length):
        model.step([Segment(t[at : at + 1], at, work.pages(i), 1) for i, t in enumerate(texts)])
    return work.batch * work.generate / (time.perf_counter() - began)


def weight_bytes_per_token(pack: Pack) -> int:
    footprint = Footprint.of_pack(pack)
    return footprint.dense + footprint.experts_per_token


def measure(folder: Path, options: ModelOptions, work: Workload, rounds: int) -> dict[str, Any]:
    pack = Pack(folder)
    with closing(load_model(pack, options)) as model:
        _check_fit(model, work)
        texts = work.texts(pack)
        warm_up = Workload(min(work.prompt, model.chunk_size), 1, 1)
        prefill_rate(model, warm_up, texts[:1])
        rates = [
            (prefill_rate(model, work, texts), decode_rate(model, work, texts))
            for _ in range(rounds)
        ]
        prefill, decode = map(median, zip(*rates))
        result = asdict(work) | {"prefill_tok_s": prefill, "decode_tok_s": decode}
        if isinstance(ops := model.backend, CpuBackend):
            bandwidth = read_bandwidth(ops.pool)
            result |= {"kernels": ops.pool.kernels.name, "threads": ops.pool.threads}
            result["read_bandwidth_gb_s"] = bandwidth / 1e9
            if work.batch == 1:
                result["bandwidth_share"] = decode * weight_bytes_per_token(pack) / bandwidth
    return result


def _check_fit(model: Model, work: Workload) -> None:
    if work.length > model.context:
        raise KtError(
            f"--prompt and --generate make {work.length:,} tokens, and the context is "
            f"{model.context:,}. Lower them."
        )
    if work.pages(work.batch - 1).stop > model.pages or work.batch > model.chunk_size:
        raise KtError("This --batch does not fit. Lower it, or raise --kv-tokens and --chunk-size.")


def render(result: dict[str, Any]) -> str:
    lines = [
        f"Prefill  {result['prefill_tok_s']:9,.1f} tok/s  ({result['batch']} x {result['prompt']})",
        f"Decode   {result['decode_tok_s']:9,.1f} tok/s  ({result['batch']} x {result['generate']})",
    ]
    if "bandwidth_share" in result:
        lines.append(
            f"Decode reads weights at {result['bandwidth_share']:.0%} of the "
            f"{result['read_bandwidth_gb_s']:.1f} GB/s that {result['threads']} threads can read here."
        )
    return "\n".join(lines)
