"""How attention bounds its memory on the GPU, and what it then takes. It imports no torch."""

from collections.abc import Callable
from typing import Any

from ktformats.blocks.block import Mixer
from ktformats.blocks.block_sparse import BlockSparse
from ktformats.blocks.compressed import FLOATS_AT_ONCE, Compressed
from ktformats.blocks.gqa import Gqa
from ktformats.blocks.mla import Mla
from ktformats.blocks.pooled import PooledMla
from ktformats.blocks.run_sparse import RunSparse
from ktformats.blocks.state import PAGE, pages_for

SPLIT_TOKENS = 512  # that are attended to together, outside blocks of queries
MOST_SPLITS = 128  # of one token's context
SPLIT_WAVES = 4  # so many tokens may each be split as far as a lone one
EXPANDED_BYTES = 192 << 20  # keys and values of some heads, for a range of the context
CARRIED_BYTES = 64 << 20  # those heads' sums, from one range to the next
SCORE_BYTES = 128 << 20  # the indexer's scores
LEAST_SCORED_TOKENS = 64  # so that a graph's step is never divided


def expansion(mixer: Mla, tokens: int) -> tuple[int, int]:
    """How many heads and positions are expanded at once, for so many queries."""
    groups = -(-4 * tokens * mixer.heads * mixer.value_dim // CARRIED_BYTES)
    heads = -(-mixer.heads // groups)
    return heads, max(1, EXPANDED_BYTES // (PAGE * _expanded_bytes(mixer, heads))) * PAGE


def _expanded_bytes(mixer: Mla, heads: int) -> int:
    return 2 * (heads * (mixer.nope_dim + mixer.value_dim) + mixer.kv_rank + mixer.rope.dim)


def scored_tokens(context: int) -> int:
    """How many tokens the indexer scores at once."""
    return max(LEAST_SCORED_TOKENS, SCORE_BYTES // (4 * PAGE * pages_for(context)))


def selection_bytes(mixer: Mixer) -> int:
    """What each token of a step keeps from one layer to the next."""
    return 4 * mixer.selected


def _compressed_bytes(mixer: Compressed, tokens: int, context: int) -> int:
    """Plain torch holds a few copies of what it gathers."""
    indexer, queries = mixer.indexer, mixer.heads * mixer.head_dim
    pooled = sum(each.width for each in mixer.compressors)
    inputs = 2 * (queries + mixer.q_rank + mixer.head_dim) + 8 * pooled + selection_bytes(mixer)
    inputs += 2 * indexer.heads * indexer.dim if indexer else 0
    each = indexer.heads + indexer.dim if indexer else mixer.heads + mixer.head_dim
    one_token = each * (mixer.window + (context // mixer.ratio if mixer.ratio else 0))
    return tokens * (inputs + 4 * queries) + 16 * max(FLOATS_AT_ONCE, one_token)


def _run_sparse_bytes(mixer: RunSparse, tokens: int, context: int) -> int:
    """Likewise."""
    inputs = 8 * (mixer.heads + mixer.kv_heads) * mixer.head_dim + 8 * selection_bytes(mixer)
    one_token = (mixer.index_heads + mixer.index_dim) * context // mixer.run
    return tokens * inputs + 20 * max(FLOATS_AT_ONCE, one_token)


def _query_and_partials(mixer: Mixer, tokens: int) -> tuple[int, int]:
    """The bytes of one token's prepared queries, and of all the results of split contexts."""
    state, heads = mixer.state()[0], mixer.heads
    splits = max(min(tokens, SPLIT_TOKENS), min(tokens, SPLIT_WAVES) * MOST_SPLITS)
    return heads * (2 * state.key_dim + 4), splits * heads * (2 * state.value_dim + 4)


def _grouped_bytes(mixer: Gqa, tokens: int, context: int) -> int:
    (query, partials), few = _query_and_partials(mixer, tokens), min(tokens, SPLIT_TOKENS)
    # A block indexer's scores. Its queries and lists are smaller than a selection of positions.
    blocks = 4 * few * mixer.kv_heads * (pages_for(context) + PAGE) * bool(mixer.selected)
    angles = 4 * mixer.head_dim
    inputs = 4 * (mixer.heads + mixer.kv_heads) * mixer.head_dim + angles + selection_bytes(mixer)
    return tokens * (inputs + query) + max(partials, blocks)


def _latent_bytes(mixer: Mla, tokens: int, context: int, least_work: int = 0) -> int:
    (query, partials), few = _query_and_partials(mixer, tokens), min(tokens, SPLIT_TOKENS)
    heads = mixer.heads
    inputs = 2 * (heads * (mixer.nope_dim + mixer.rope.dim) + mixer.kv_rank + mixer.rope.dim)
    # A shorter sequence in the chunk may expand more heads at once, but no more bytes.
    expanded = min(EXPANDED_BYTES, context * _expanded_bytes(mixer, heads))
    carried = min(CARRIED_BYTES, 4 * tokens * heads * mixer.value_dim) + 8 * tokens * heads
    work = 2 * tokens * heads * mixer.value_dim + max(few * query + partials, expanded + carried)
    if indexer := mixer.indexer:
        inputs += 2 * (indexer.heads + 1) * indexer.dim + 4 * indexer.heads + selection_bytes(mixer)
        scores = 4 * min(tokens, scored_tokens(context)) * PAGE * pages_for(context)
        index_query = indexer.heads * (2 * indexer.dim + 4)
        work = max(work, tokens * (index_query + selection_bytes(mixer)) + scores)
    return tokens * inputs + max(work, least_work)


def _pooled_bytes(mixer: PooledMla, tokens: int, context: int) -> int:
    """Plain torch pools the keys, and scores them."""
    if not mixer.indexer or mixer.reuses_selection:
        return _latent_bytes(mixer, tokens, context)
    one_token = context * (mixer.indexer.heads + mixer.indexer.dim) // mixer.ratio
    scoring = 8 * tokens * selection_bytes(mixer) + 16 * max(FLOATS_AT_ONCE, one_token)
    return _latent_bytes(mixer, tokens, context, scoring)


PEAKS: dict[type, Callable[[Any, int, int], int]] = {
    Gqa: _grouped_bytes,
    BlockSparse: _grouped_bytes,
    RunSparse: _run_sparse_bytes,
    Mla: _latent_bytes,
    PooledMla: _pooled_bytes,
    Compressed: _compressed_bytes,
}


def attention_bytes(mixer: Mixer, tokens: int, context: int) -> int:
    """A chunk's peak, with its queries, keys and values, its result and its selection."""
    if recurrent := mixer.recurrent:
        return 12 * tokens * recurrent.width + 2 * recurrent.size
    return PEAKS[type(mixer)](mixer, tokens, context)
