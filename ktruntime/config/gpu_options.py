"""The settings that divide a model between a graphics card and the CPU."""

import re
from dataclasses import dataclass, fields
from typing import Any

import click

from ktruntime.config.settings import POSITIVE, Settings, setting


class AutoOrCount(click.ParamType):
    name = "auto|N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "auto":
            return value
        if not re.fullmatch("[0-9]+", str(value)):
            self.fail(f"{value!r} is neither auto nor a whole number from 0 up.", param, ctx)
        return int(value)


class DeviceName(click.ParamType):
    name = "auto|cpu|cuda[:N]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not re.fullmatch("auto|cpu|cuda(:[0-9]+)?", str(value)):
            self.fail(f"{value!r} is not auto, cpu, cuda or cuda:N.", param, ctx)
        return str(value)


@dataclass(frozen=True)
class GpuOptions(Settings):
    device: str = setting("auto", DeviceName(), "Where attention and the dense layers run.")
    gpu_experts: int | str = setting(
        "auto",
        AutoOrCount(),
        "Experts on the card, per MoE layer on average. `auto` fills what the KV cache leaves.",
        "--kt-num-gpu-experts",
    )
    expert_placement: str | None = setting(
        None,
        click.Choice(["uniform", "front-loading", "frequency"]),
        "Which experts go on the card.  [default: frequency if there are counts, else uniform]",
        "--kt-expert-placement-strategy",
    )
    routing_counts: str | None = setting(
        None,
        click.Path(dir_okay=False),
        "A JSON file of how often each expert is used: read at start if it exists, then updated.",
    )
    dynamic_experts: bool = setting(
        False,
        click.BOOL,
        "Between steps, move the experts that are used most to the card.",
        "--kt-enable-dynamic-expert-update",
    )
    gpu_prefill_threshold: int | str = setting(
        "auto",
        AutoOrCount(),
        "A step of this many tokens streams the experts to the card. 0 never does, nor does "
        "`auto` if there is no room for it.",
        "--kt-gpu-prefill-token-threshold",
    )
    gpu_prefill_tokens: int | None = setting(
        None, POSITIVE, "Most tokens in a streamed step.  [default: 16384, or what fits in 2 GB]"
    )
    cuda_graphs: bool = setting(True, click.BOOL, "Replay small steps as CUDA graphs.")
    deferred_experts: int = setting(
        0,
        click.IntRange(min=0),
        "This many of a token's lightest experts join one layer late. Changes the output.",
        "--kt-max-deferred-experts-per-token",
    )

    def flags_needing_gpu(self) -> list[str]:
        """The flags that were given and that a run without a card could only ignore."""
        harmless = {"gpu_experts": 0, "gpu_prefill_threshold": 0, "cuda_graphs": False}
        return [
            "--" + item.name.replace("_", "-")
            for item in fields(GpuOptions)
            if item.name not in ("device", "deferred_experts")
            and getattr(self, item.name) not in (item.default, harmless.get(item.name))
        ]
