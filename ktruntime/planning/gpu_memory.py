"""What the hybrid engine needs on the card, besides weights.

Dense weights and each expert slot cost what they cost in the pack. The embedding stays on the
host, and so do all routed experts, including those that also have a slot on the card. The card
holds one page of KV cache more than the capacity says.
"""

from collections.abc import Iterable

from ktformats.architecture import Architecture
from ktformats.blocks.state import Paged
from ktformats.codecs.tiles import BLOCK, blocks
from ktformats.errors import KtError
from ktruntime.backends.cuda.settings import GRAPH_TOKENS, STREAMED_AT_ONCE, GpuSettings
from ktruntime.config.options import GpuOptions, ModelOptions

RING_BYTES = 1_000_000_000
MOST_PREFILL_TOKENS, PREFILL_BYTES = 16384, 2_000_000_000
HIDDEN_COPIES = 5  # residual, input of the experts, that rotated, their sum, the shared expert's
WORKSPACE_BYTES = 512 << 20  # cuBLAS, loaded kernels, graphs and the allocator's slack


def gpu_settings(model: Architecture, options: ModelOptions, slots: int, size: int) -> GpuSettings:
    threshold, each = options.gpu_prefill_threshold, options.gpu_experts
    return GpuSettings(
        expert_slots=slots,
        # It runs once for each drafted token, so it comes first unless a count is given.
        mtp_slots=each if isinstance(each, int) else model.router.experts,
        placement=options.expert_placement,
        counts_file=options.routing_counts,
        dynamic_experts=options.dynamic_experts,
        stream_threshold=None if threshold == "auto" else int(threshold),
        step_tokens=prefill_tokens(model, options.chunk_size, options),
        ring_bytes=ring_bytes(model, size),
        graphs=options.cuda_graphs,
        deferred_experts=options.deferred_experts,
        kv_bits=options.kv_bits,
    )


def prefill_tokens(architecture: Architecture, chunk_size: int, options: GpuOptions) -> int:
    """The most tokens in one step."""
    asked = options.gpu_prefill_tokens
    if asked and (asked < chunk_size or options.gpu_prefill_threshold == 0):
        raise KtError("--gpu-prefill-tokens needs streaming on, and at least --chunk-size tokens.")
    if options.gpu_prefill_threshold == 0:
        return chunk_size
    fitting = min(MOST_PREFILL_TOKENS, PREFILL_BYTES // _waiting_bytes(architecture, options))
    threshold = 0 if options.gpu_prefill_threshold == "auto" else int(options.gpu_prefill_threshold)
    if asked and threshold > asked:
        raise KtError(
            f"--gpu-prefill-threshold {threshold} exceeds --gpu-prefill-tokens {asked}, so no step "
            "would be streamed. Lower the first, or raise the second."
        )
    return asked or max(chunk_size, fitting, threshold)


def ring_bytes(architecture: Architecture, size: int = 1) -> int:
    """Two halves, neither larger than a layer's slices at 8 bits, on one of `size` ranks."""
    hidden, width = BLOCK * blocks(architecture.hidden), _slice_width(architecture, size)
    expert = 3 * hidden * width + 4 * (hidden + 2 * width)
    return min(RING_BYTES, 2 * architecture.router.experts * expert)


def gpu_buffer_bytes(
    architecture: Architecture, chunk_size: int, context: int, options: GpuOptions, size: int = 1
) -> int:
    """An estimate of the ring, the graphs and a step's activations, without CUDA's own context."""
    model, widest = architecture, architecture.vocab
    routed = model.router.top_k * (model.moe.width + model.hidden) + 4 * model.moe.dense_width
    for layer in set(model.layers):
        mixer, state = layer.mixer, layer.mixer.state()[0]
        attending = (4 if state.latent else 6) * mixer.heads * state.key_dim
        attending += 2 * context if mixer.selected else 0
        widest = max(widest, attending, routed, 4 * layer.ffn.dense_width)
    tokens = chunk_size + (2 * GRAPH_TOKENS[-1] if options.cuda_graphs else 0)
    total = WORKSPACE_BYTES + 4 * tokens * (widest + 8 * model.hidden)
    if options.gpu_prefill_threshold == 0:
        return total
    streamed = prefill_tokens(model, chunk_size, options)
    inner = 4 * min(streamed, STREAMED_AT_ONCE) * model.router.top_k * _slice_width(model, size)
    return total + ring_bytes(model, size) + inner + streamed * _waiting_bytes(model, options)


def gpu_cache_bytes_per_token(shapes: Iterable[Paged], kv_bits: int) -> int:
    scale = 4 if kv_bits == 8 else 0
    return sum(
        shape.heads * ((width * kv_bits + shape.rope_dim * (16 - kv_bits)) // 8 + scale)
        for shape in shapes
        for width in ([shape.key_dim] if shape.latent else [shape.key_dim, shape.value_dim])
    )


def _slice_width(model: Architecture, size: int) -> int:
    return BLOCK * -(-blocks(model.moe.width) // size)


def _waiting_bytes(model: Architecture, options: GpuOptions) -> int:
    """What a token keeps on the card while a layer's experts are streamed."""
    selected = max(layer.mixer.selected for layer in model.layers)
    copies = HIDDEN_COPIES + (3 if options.deferred_experts else 0)
    return 4 * (copies * model.hidden + selected)
