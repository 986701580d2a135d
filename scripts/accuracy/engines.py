"""Makes Granite in each engine's formats, and runs it."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from random import Random
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from accuracy.judge import MODEL, WINDOW, Judge, float_model, model_logits
from ktconvert.calibration import BUILT_IN
from ktconvert.cli import main as ktconvert
from ktformats.blocks.state import PAGE
from ktformats.pack.reader import Pack
from ktruntime.cli.bench.speed import Workload, decode_rate
from ktruntime.config.options import ModelOptions
from ktruntime.loading import load_model
from ktruntime.model.step import Segment
from speed.peer_depth import Timer, compile_driver, running

NONSENSE = 6  # a KL divergence that no rounding explains
Row = dict[str, Any]  # "bytes", and a divergence for each text


@dataclass
class Ours:
    """A format's name is the converter's flags."""

    folder: Path
    threads: int

    def _opened(self, name: str) -> Any:
        if not (self.folder / name / "manifest.json").exists():
            flags = "-o", self.folder / name, "--numa", 1, "--threads", self.threads
            ktconvert.main([MODEL, *name.split(), *map(str, flags)], standalone_mode=False)
        options = ModelOptions(threads=self.threads, device="cpu", context=2 * WINDOW)
        return closing(load_model(Pack(self.folder / name), options))

    def measure(self, name: str, judge: Judge) -> Row:
        def logits(windows: Tensor) -> Tensor:
            pages = list(range(WINDOW // PAGE))
            steps = ([Segment(ids, 0, pages, WINDOW // 2)] for ids in windows.tolist())
            return torch.stack([model.step(step).logits.clone() for step in steps])

        with self._opened(name) as model:
            size = sum(path.stat().st_size for path in (self.folder / name).iterdir())
            return {"bytes": size} | judge.divergences(logits)

    @contextmanager
    def timer(self, name: str) -> Iterator[Timer]:
        text = Random(0).choices(range(1024), k=WINDOW)  # as the peers' driver draws them
        with self._opened(name) as model:
            yield lambda depth, _, steps: decode_rate(model, Workload(0, steps, 1, depth), [text])


@dataclass
class Peer:
    """llama.cpp or ik_llama.cpp. All their formats get an importance matrix from our text."""

    name: str
    source: Path
    f16: Path
    folder: Path
    threads: int

    @cached_property
    def _driver(self) -> Path:
        return compile_driver(self.name, self.source, self.folder)

    def _run(self, *command: object, **variables: str) -> None:
        words, environment = list(map(str, command)), os.environ | variables
        done = subprocess.run(words, cwd=self.folder, env=environment, capture_output=True)
        if done.returncode:
            raise click.ClickException(f"{words[0]} failed:\n{done.stderr[-2000:].decode()}")

    def _command(self, kind: str) -> list[object]:
        programs, is_ik = self.source / "build/bin", self.name == "ik_llama.cpp"
        importance, file = self.folder / "imatrix.dat", self.folder / f"{self.name} {kind}.gguf"
        unfinished = file.with_suffix(".part")
        if not importance.exists():
            flags = "-m", self.f16, "-f", BUILT_IN, "-c", WINDOW, "-t", self.threads, "--no-ppl"
            if is_ik:  # whose own program crashes on Granite
                raise click.ClickException("Give --llama-cpp too, for the importance matrix.")
            old_form = "--output-format", "dat"  # which both read
            self._run(programs / "llama-imatrix", *flags, *old_form, "-o", unfinished)
            unfinished.rename(importance)
        if not file.exists():
            files = "--imatrix", importance, self.f16, unfinished
            self._run(programs / "llama-quantize", *files, kind, self.threads)
            unfinished.rename(file)
        return [self._driver, "-m", file, "-c", 2 * WINDOW, "-t", self.threads, *["-rtr"] * is_ik]

    def measure(self, kind: str, judge: Judge) -> Row:
        command, ids = self._command(kind), self.folder / f"{self.name} {kind}.ids"

        def logits(windows: Tensor) -> Tensor:
            windows.int().numpy().tofile(ids)
            self._run(*command, WINDOWS=str(ids))
            values = np.fromfile(written := Path(f"{ids}.logits"), np.float32)
            written.unlink()
            return torch.from_numpy(values).view(len(windows), WINDOW // 2, -1)

        found = judge.divergences(logits)
        if min(found.values()) > NONSENSE:
            raise click.ClickException(f"This {self.name} computes Granite wrongly: {found}")
        return {"bytes": Path(str(command[2])).stat().st_size} | found

    def timer(self, kind: str) -> AbstractContextManager[Timer | None]:
        return running(*self._command(kind))


class KTransformers:
    """In floats: one scale per row of an expert, 8-bit activations, and the rest in BF16."""

    def measure(self, name: str, judge: Judge) -> Row:
        model, bits = float_model(), int(name[-1])
        size = 2 * sum(weights.numel() for weights in model.parameters())
        for layer in model.model.layers:
            experts = layer.block_sparse_moe.experts
            experts.forward = partial(_per_row_experts, experts)
            for weights in experts.parameters():
                weights.copy_(_per_row(weights, 2 ** (bits - 1) - 1))
                size += weights.numel() * (bits - 16) // 8 + 4 * weights[..., 0].numel()
        return {"bytes": size} | judge.divergences(partial(model_logits, model))

    def timer(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()


def _per_row(x: Tensor, top: int) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-20) / top
    return (x / scale).round() * scale


def _per_row_experts(module: Any, x: Tensor, chosen: Tensor, topk_weights: Tensor) -> Tensor:
    out, x = torch.zeros_like(x), _per_row(x, 127)
    for expert in chosen.unique().tolist():
        tokens, slots = torch.where(chosen == expert)
        gate, up = (x[tokens] @ module.gate_up_proj[expert].T).chunk(2, -1)
        result = _per_row(silu(gate) * up, 127) @ module.down_proj[expert].T
        out.index_add_(0, tokens, result * topk_weights[tokens, slots, None])
    return out
