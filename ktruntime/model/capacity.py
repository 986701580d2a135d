"""Decides the context and the size of the KV cache, and refuses what cannot fit."""

import logging

from ktformats.architecture import Architecture, Gqa
from ktformats.errors import KtError
from ktformats.pack import Pack
from ktruntime.model.attention import cache_shapes
from ktruntime.model.cpu.cache import page_bytes
from ktruntime.model.runner import Capacity
from ktruntime.options import ModelOptions
from ktruntime.step import PAGE

log = logging.getLogger(__name__)

CACHE_SHARE = 0.5  # of the memory that is left, unless the user asks for more
LEAST_CACHE_TOKENS = 1 << 16  # so that a model with a short context still serves many requests


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def served_bytes(pack: Pack) -> int:
    files = pack.manifest.files
    return sum(record.size for name, record in files.items() if not name.startswith("mtp-"))


def step_bytes(model: Architecture, tokens: int, teams: int) -> int:
    """A generous estimate of a step's buffers."""
    attention = model.attention
    width = attention.head_dim if isinstance(attention, Gqa) else 2 * attention.kv_rank
    experts = 3 * model.router.top_k * (model.expert_width + 128 * teams)
    floats = model.vocab + (8 + teams) * model.hidden + 6 * attention.heads * width
    return 4 * tokens * (floats + experts + 3 * (model.dense_width + model.shared_width))


def choose_capacity(pack: Pack, options: ModelOptions, available: int, teams: int) -> Capacity:
    model = pack.architecture
    if options.context and options.context > model.context:
        raise KtError(f"--context is {options.context:,}, but the model ends at {model.context:,}.")
    if options.context and options.kv_tokens and options.context > options.kv_tokens:
        raise KtError(f"--context {options.context} needs at least that many --kv-tokens.")
    layers = [part for part in pack.parts.values() if part.kind == "layer"]
    shapes = [shape for part in layers for shape in cache_shapes(model, part)]
    page = sum(sum(page_bytes(shape, options.kv_bits)) for shape in shapes)
    weights = 0 if options.backend == "reference" else served_bytes(pack)
    buffers = step_bytes(model, options.chunk_size, teams)
    spare = available - weights - buffers

    context = options.context or model.context
    default = min(max(2 * context, LEAST_CACHE_TOKENS), int(spare * CACHE_SHARE) // page * PAGE)
    pages = -(-(options.kv_tokens or max(default, options.context or 1)) // PAGE)
    if pages * page > spare:
        fits = (
            f"Only {spare // page * PAGE:,} tokens of cache fit: lower --context or --kv-tokens"
        )
        raise KtError(
            f"Not enough memory: {gigabytes(available)} is available, the weights need "
            f"{gigabytes(weights)}, steps of {options.chunk_size:,} tokens {gigabytes(buffers)} "
            f"and the KV cache {gigabytes(pages * page)}. "
            + (f"{fits}." if spare > page else "Lower --chunk-size, free memory or use amxint4.")
        )
    capacity = Capacity(min(context, pages * PAGE), pages, options.chunk_size)
    log.info(
        "Memory: weights %s, step buffers up to %s, KV cache up to %s for %s tokens. Context: %s%s.",
        *map(gigabytes, (weights, buffers, pages * page)),
        f"{pages * PAGE:,}",
        f"{capacity.context:,}",
        f" of the model's {model.context:,}" if capacity.context < model.context else "",
    )
    return capacity
