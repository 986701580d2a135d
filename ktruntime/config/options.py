"""The settings of the model, the engine, the chat commands and the server."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import click

from ktformats.errors import KtError
from ktruntime.config.settings import JSON_OBJECT, POSITIVE, Pattern, Settings, setting
from ktruntime.config.sizes import BYTES, AutoOrTokens, mebibytes, tokens

API_KEY_VARIABLE = "KTRUNTIME_API_KEY"
ROUTING_CACHE_VARIABLE = "KTRUNTIME_ROUTING_CACHE"
SECONDS = click.FloatRange(min=0, min_open=True)
FRACTION = click.FloatRange(0, 1)
AUTO_OR_COUNT = Pattern("auto|N", "auto|[0-9]+", "neither auto nor a whole number from 0 up")
AUTO_OR_TOKENS = AutoOrTokens()
DEVICE = Pattern("auto|cpu|cuda[:N]", "auto|cpu|cuda(:[0-9]+)?", "not auto, cpu, cuda or cuda:N")
RANKS = click.IntRange(1, 64)
DRAFTERS = click.Choice(["auto", "mtp", "ngram", "off"])
TOKENS = tokens()
# The codecs that --to and --dense offer. They are named here so that --help imports nothing.
TRELLISES = "trellis2", "trellis3", "trellis4"
EXPERT_CODECS = {"amxint4": "int4", "amxint8": "int8"} | {name: name for name in TRELLISES}
EXPERT_FORMAT = click.Choice(list(EXPERT_CODECS), case_sensitive=False)
DENSE_FORMAT = click.Choice(["bf16", "int8", "int4", *TRELLISES], case_sensitive=False)
AMX_FORMAT = click.Choice(["amxint4", "amxint8"], case_sensitive=False)  # KTransformers' methods


@dataclass(frozen=True)
class ConversionOptions(Settings):
    heading = "Converting a checkpoint"

    to: str | None = setting(
        None, EXPERT_FORMAT, "The experts' format.  [default: the most accurate that fits well]"
    )
    dense: str | None = setting(
        None, DENSE_FORMAT, "The dense layers' format.  [default: int8, unless only int4 fits]"
    )


@dataclass(frozen=True)
class GpuOptions(Settings):
    heading = "GPU"

    device: str = setting("auto", DEVICE, "Where attention and the dense layers run.")
    gpu_experts: int | str = setting(
        "auto",
        AUTO_OR_COUNT,
        "Experts on the GPU, per MoE layer on average. `auto` fills what the KV cache leaves.",
        "--kt-num-gpu-experts",
    )
    gpu_experts_ratio: float | None = setting(
        None,
        FRACTION,
        "The fraction of all experts that goes on the GPU, instead of --gpu-experts.",
        "--kt-gpu-experts-ratio",
    )
    expert_placement: str | None = setting(
        None,
        click.Choice(["uniform", "front-loading", "frequency"]),
        "Which experts go on the GPU.  [default: frequency if there are counts, else uniform]",
        "--kt-expert-placement-strategy",
    )
    routing_counts: str | None = setting(
        None,
        click.Path(dir_okay=False),
        "A JSON file of how often each expert is used: read at start if it exists, then updated.",
    )
    routing_cache: str | None = setting(
        None,
        click.STRING,
        "The folder that keeps each pack's counts if no file is given, or `off`.  "
        f"[default: ${ROUTING_CACHE_VARIABLE}, or ktpack/routing in the user's cache]",
    )
    dynamic_experts: bool = setting(
        False,
        click.BOOL,
        "Between steps, move the experts that are used most to the GPU.",
        "--kt-enable-dynamic-expert-update",
    )
    gpu_prefill_threshold: int | str = setting(
        "auto",
        AUTO_OR_TOKENS,
        "A step of this many tokens streams the experts to the GPU. 0 never does, nor does "
        "`auto` if there is no room for it.",
        "--kt-gpu-prefill-token-threshold",
    )
    gpu_prefill_tokens: int | None = setting(
        None, TOKENS, "Most tokens in a streamed step.  [default: 32768, or what fits]"
    )
    cpu_mlps: int | str = setting(
        "auto",
        AUTO_OR_COUNT,
        "Layers whose shared expert or dense MLP runs on the CPU, to make room on the GPU.",
    )
    gpu_reserve: int = setting(
        0, mebibytes(0), "MiB of the GPU's memory that the plan leaves unused."
    )
    gpu_prefill_pause: float = setting(
        30,
        click.FloatRange(0, 3600),
        "Seconds for which a streamed step may pause running answers. 0 lets none do so.",
    )
    kv_host_tokens: int | None = setting(
        None,
        tokens(0),
        "Tokens kept in RAM after the GPU's KV cache evicts them.  [default: by free memory]",
    )
    cuda_graphs: bool = setting(True, click.BOOL, "Replay small steps as CUDA graphs.")
    deferred_experts: int = setting(
        0,
        click.IntRange(min=0),
        "This many of a token's lightest experts are added one layer late. Changes the output.",
        "--kt-max-deferred-experts-per-token",
    )

    def needing_gpu(self) -> list[str]:
        """The fields that were given and that a run without a GPU could only ignore."""
        return [
            item.name
            for item in fields(GpuOptions)
            if item.name not in ("device", "deferred_experts")
            and getattr(self, item.name) not in (item.default, 0, "off")
        ]


@dataclass(frozen=True)
class CpuOptions(Settings):
    heading = "CPU"

    threads: int | None = setting(
        None, POSITIVE, "CPU worker threads.  [default: one per allowed core]", "--kt-cpuinfer"
    )
    pools: int | None = setting(
        None,
        POSITIVE,
        "Thread pools that split each expert.  [default: one per NUMA node]",
        "--kt-threadpool-count",
    )
    numa_nodes: str | None = setting(
        None,
        click.STRING,
        "The NUMA nodes to use, separated by commas.  [default: all that have room]",
        "--kt-numa-nodes",
    )
    oversubscribe: bool = setting(False, click.BOOL, "Allow more threads than cores. Very slow.")


@dataclass(frozen=True)
class ContextOptions(Settings):
    heading = "Context and memory"

    context: int | None = setting(
        None,
        TOKENS,
        "Longest sequence, such as 32k.  [default: the model's, if it fits]",
        "--context-length",
    )
    yarn: bool = setting(
        False, click.BOOL, "Reach a --context beyond the model's own, by scaling with YaRN."
    )
    yarn_original_context: int | None = setting(
        None, TOKENS, "The length that YaRN scales from.  [default: as the config says]"
    )
    kv_tokens: int | None = setting(
        None,
        TOKENS,
        "Size of the KV cache, shared by all requests.  [default: by free memory]",
        "--max-total-tokens",
    )
    kv_bits: int = setting(16, click.Choice([16, 8]), "Bits per value in the KV cache.")
    state_memory: int | None = setting(
        None,
        mebibytes(1),
        "MiB for the state of linear attention or sliding windows: that of running requests, and "
        "the prefix cache's snapshots.  [default: by free memory]",
    )
    chunk_size: int = setting(512, TOKENS, "Most tokens in one step.", "--chunked-prefill-size")


@dataclass(frozen=True)
class SpeculationOptions(Settings):
    heading = "Speculative decoding"

    speculate: str = setting(
        "auto", DRAFTERS, "Draft tokens with the MTP layer, by prompt lookup, or both (`auto`)."
    )
    speculative_num_steps: int | None = setting(
        None, POSITIVE, "Tokens to draft in each step.  [default: as many as pay, down to none]"
    )


@dataclass(frozen=True)
class ParallelOptions(Settings):
    heading = "Several GPUs or hosts"

    tensor_parallel_size: int | None = setting(
        None,
        RANKS,
        "GPUs, or CPU processes, that split each layer.  [default: all GPUs, if that helps]",
        "--tp",
        "--tp-size",
    )
    pipeline_parallel_size: int = setting(
        1, RANKS, "Stages that each hold some of the layers.", "--pp", "--pp-size"
    )
    rank_timeout: float = setting(
        30, click.FloatRange(1, 86400), "A rank that is silent for this many seconds ends them all."
    )


@dataclass(frozen=True)
class ModelOptions(ParallelOptions, SpeculationOptions, GpuOptions, CpuOptions, ContextOptions):
    heading = "Checks"

    backend: str = setting(
        "auto",
        click.Choice(["auto", "reference"]),
        "`reference` computes in plain float32, slowly, for checking results.",
    )
    expect_format: str | None = setting(
        None,
        AMX_FORMAT,
        "Refuse a pack whose experts are in another format.",
        "--kt-method",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.yarn and not self.context:
            raise KtError("--yarn needs the length to reach, such as --context 128k.")
        if self.yarn_original_context and not self.yarn:
            raise KtError("--yarn-original-context needs --yarn.")
        if self.speculative_num_steps and self.speculate == "off":
            raise KtError("--speculative-num-steps needs --speculate auto, mtp or ngram.")
        if self.speculative_num_steps and self.speculative_num_steps >= self.chunk_size:
            raise KtError("--speculative-num-steps must be below --chunk-size.")

    @property
    def needs_whole_pack(self) -> bool:
        return self.pipeline_parallel_size == 1

    def model_values(self) -> dict[str, Any]:
        """Without a subclass's own fields. Another process makes its `ModelOptions` of them."""
        return {item.name: getattr(self, item.name) for item in fields(ModelOptions)}


@dataclass(frozen=True)
class BenchOptions(ModelOptions):
    speculate: str = setting(
        "off", DRAFTERS, "Decode the model's own greedy answer, with drafts from this source."
    )
    routing_cache: str | None = setting(
        "off", click.STRING, "As for `serve`, whose counts a benchmark's text would distort."
    )


@dataclass(frozen=True)
class EngineOptions(ModelOptions):
    heading = "Batching and the prefix cache"

    max_running_requests: int = setting(32, POSITIVE, "Most sequences in one batch.")
    prefix_cache: bool = setting(
        True, click.BOOL, "Reuse the KV cache of repeated prefixes.", " /--disable-radix-cache"
    )
    kv_disk: str | None = setting(
        None,
        click.Path(file_okay=False, path_type=str),
        "A folder that keeps the prefix cache, also across restarts. It stores conversations.",
    )
    kv_disk_size: int | None = setting(
        None, BYTES, "Its limit, such as 100G.  [default: 100G, or half of the free space]"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_host_tokens and not self.prefix_cache:
            raise KtError("--kv-host-tokens needs the prefix cache, which this run has turned off.")
        if self.kv_disk is not None:
            self._check_kv_disk()
        elif self.kv_disk_size:
            raise KtError("--kv-disk-size needs a folder. Give --kv-disk too.")

    def _check_kv_disk(self) -> None:
        if not self.kv_disk:
            raise KtError("The folder of --kv-disk is empty text. Give one, or drop the flag.")
        if not self.prefix_cache:
            raise KtError("--kv-disk needs the prefix cache, which this run has turned off.")
        if self.backend == "reference":
            raise KtError("--kv-disk does not work with --backend reference. Drop one of them.")
        # Loading fills in the size that it chooses, and so comes here again.
        if (ranks := (self.tensor_parallel_size or 1) * self.pipeline_parallel_size) > 1:
            raise KtError(
                f"--kv-disk works with one rank only, and this run has {ranks}. Drop it, or give "
                "--tensor-parallel-size 1 and no --pipeline-parallel-size."
            )


@dataclass(frozen=True)
class ChatOptions(Settings):
    heading = "Chat template and reasoning"

    chat_template: str | None = setting(
        None, click.Path(), "A Jinja file to use instead of the pack's template."
    )
    chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, JSON_OBJECT, "Variables for the template. A request's own win, name by name."
    )
    thinking: str = setting(
        "auto",
        click.Choice(["auto", "on", "off"]),
        "Whether the model reasons before it answers. `auto` follows its template.",
    )
    reasoning_budget: int | None = setting(
        None, TOKENS, "Most tokens of reasoning, unless a request gives its own.  [default: any]"
    )


@dataclass(frozen=True)
class SamplingDefaults(Settings):
    heading = "Sampling, where a request does not say"

    max_tokens: int | None = setting(
        None, TOKENS, "Longest answer.  [default: until the context is full]"
    )
    temperature: float | None = setting(
        None, click.FloatRange(0, 100), "0 is greedy.  [default: the model's, or 1]"
    )
    top_p: float | None = setting(
        None, FRACTION, "Keep the likeliest tokens up to this total probability."
    )
    top_k: int | None = setting(None, click.IntRange(min=0), "Keep this many tokens; 0 keeps all.")
    min_p: float | None = setting(
        None, FRACTION, "Drop tokens below this fraction of the top probability."
    )
    repetition_penalty: float | None = setting(
        None, click.FloatRange(0.01, 100), "Above 1, tokens seen before become less likely."
    )
    presence_penalty: float | None = setting(
        None, click.FloatRange(-2, 2), "Taken from the logits of tokens that the answer has."
    )
    frequency_penalty: float | None = setting(
        None, click.FloatRange(-2, 2), "The same, for each time that the answer has them."
    )


@dataclass(frozen=True)
class SamplingOptions(SamplingDefaults):
    heading = "Sampling"

    seed: int | None = setting(None, click.INT, "Makes the answer repeatable.")


@dataclass(frozen=True)
class ServerOptions(Settings):
    heading = "Server"

    host: str = setting("127.0.0.1", click.STRING, "Address to listen on.")
    port: int = setting(8000, click.IntRange(0, 65535), "Port to listen on; 0 picks a free one.")
    api_key: str | None = setting(
        None, click.STRING, f"Require this bearer token.  [default: ${API_KEY_VARIABLE}]"
    )
    served_model_name: str | None = setting(
        None, click.STRING, "The only model name that requests may use.  [default: any]"
    )
    cors_origins: str | None = setting(
        None, click.STRING, "Web origins that may call the server, separated by commas, or *."
    )
    allowed_hosts: str | None = setting(
        None,
        click.STRING,
        "Host names that requests may use, such as a proxy's, separated by commas, or *.  "
        "[default: this machine's own on a loopback address without a key, else any]",
    )
    max_queued_requests: int = setting(
        256, click.IntRange(min=0), "Sequences that may wait; more get status 429."
    )
    idle_prefill: bool = setting(
        True, click.BOOL, "While idle, prefill a history that the next message will rewrite."
    )
    keep_alive_seconds: float = setting(
        10, SECONDS, "A silent stream gets a keep-alive this often."
    )
    stall_seconds: float = setting(
        600, SECONDS, "A step this long counts as stuck; twice as long ends the server."
    )
    drain_seconds: float = setting(60, SECONDS, "Time that open requests get after SIGTERM.")
