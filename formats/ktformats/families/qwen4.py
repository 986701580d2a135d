"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5 with gated streams, an indexer and a table of n-grams."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from math import isqrt

from ktformats.architecture import Architecture, LayerSpec
from ktformats.blocks.block import Mixer
from ktformats.blocks.gated_streams import GatedStreams
from ktformats.blocks.hyper import MOST_STREAMS
from ktformats.blocks.ngrams import HASH_ROLES, Ngrams
from ktformats.blocks.run_sparse import RunSparse
from ktformats.blocks.state import PAGE
from ktformats.families import qwen_hybrid
from ktformats.families.common import with_connection
from ktformats.families.config import Config, require, require_width
from ktformats.families.family import Locations, Stored, fused, plus_one

MOST_TABLES, LONGEST_NGRAM, MOST_HEADS_EACH, LARGEST_BASE = 4, 8, 32, 1 << 28
INDEXED = "full_attention", "indexed_attention"
QWEN4_DEFAULTS = {
    "indexer_n_heads": 4,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}


def _indexed(config: Config, attention: Mixer) -> RunSparse:
    config.expect("indexer_kv_heads", 1)
    run, budget = config.count("indexer_compress_ratio"), config.count("indexer_budget")
    require(PAGE % run == 0, f"indexer_compress_ratio is {run}, which does not divide {PAGE}")
    require(budget % run == 0, "indexer_budget is not a multiple of indexer_compress_ratio")
    heads = config.count("indexer_n_heads", most=256)
    dim = config.count("indexer_head_dim", most=qwen_hybrid.WIDEST_HEAD)
    indexed = RunSparse(
        **vars(attention), index_heads=heads, index_dim=dim, run=run, top_runs=budget // run
    )
    require(indexed.rope.dim <= dim, "the rope dimension exceeds indexer_head_dim")
    return indexed


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in count(start) if all(n % d for d in range(2, isqrt(n) + 1)))


def _tables(config: Config, model: Architecture) -> dict[int, Ngrams]:
    """By layer. Each head has a prime number of rows, and no two have the same."""
    ids, tables = config.items("ple_layer_ids"), dict[int, Ngrams]()
    linear = [number for number, s in enumerate(model.layers, 1) if s.mixer.recurrent]
    require(
        len(ids) <= MOST_TABLES and all(type(i) is int and i in linear for i in ids),
        f"ple_layer_ids must list at most {MOST_TABLES} linear layers, counted from 1",
    )
    if not ids:
        return tables
    longest = config.count("ngram_size", default=3, least=2, most=LONGEST_NGRAM)
    each = config.count("heads_per_ngram", default=8, most=MOST_HEADS_EACH)
    heads = (longest - 1) * each
    dim, uneven = divmod(config.count("ple_embed_dim", default=model.hidden), heads)
    require(not uneven, f"ple_embed_dim does not divide over {heads} heads")
    taps = config.count("ple_conv_kernel_size", default=4, least=2, most=qwen_hybrid.MOST_TAPS)
    eos = config.values.get("eos_token_id")
    first = Config({"eos_token_id": eos[0] if isinstance(eos, list) and eos else eos})
    boundary = first.count("eos_token_id", least=0, most=model.vocab - 1)
    base = config.count("ngram_vocab_size_base", default=20_000_000, least=2, most=LARGEST_BASE)
    multiple = config.count("make_ngram_vocab_size_divisible_by", default=128)
    primes, streams = _primes_from(base), model.connection.streams
    for number in sorted(set(ids)):
        rows = -(-sum(islice(primes, heads)) // multiple) * multiple
        tables[number - 1] = Ngrams(longest, each, dim, rows, taps, streams, boundary)
    return tables


def _check_mtp(config: Config, attention: RunSparse) -> None:
    own = Config(config.section("mtp"))
    kinds = config.items("mtp_layer_types") + own.items("layer_types")
    require(all(kind in INDEXED for kind in kinds), "an MTP layer must have indexed attention")
    own.expect("rope_theta", attention.rope.theta)
    own.expect("mtp_use_hidden_state_from_layer", None)


def read(config: Config) -> Architecture:
    defaults = QWEN4_DEFAULTS if config.values["model_type"] in QWEN4.model_types else {}
    kinds = [INDEXED[0] if kind in INDEXED else kind for kind in config.items("layer_types")]
    mtp = config.values.get("num_mtp_layers", config.values.get("mtp_num_hidden_layers"))
    config = Config(defaults | config.values | {"layer_types": kinds, "mtp_num_hidden_layers": mtp})
    model = qwen_hybrid.read(config)

    streams = config.count("hc_count", default=4, least=2, most=MOST_STREAMS)
    require_width(streams * model.hidden, "hc_count * hidden_size")
    model = with_connection(model, GatedStreams(streams, config.count("hc_lowrank", default=320)))
    gate = config.values.get("output_gate_type", "silu")
    require(gate in ("silu", "sigmoid"), f"output_gate_type {gate!r:.40} is not implemented")
    delta = replace(qwen_hybrid.read_delta(config), sigmoid_gate=gate == "sigmoid")
    attention, tables = _indexed(config, model.mtp_layer.mixer), _tables(config, model)
    _check_mtp(config, attention)
    layers = tuple(
        replace(s, mixer=delta if s.mixer.recurrent else attention, ngrams=tables.get(index))
        for index, s in enumerate(model.layers)
    )
    return replace(model, layers=layers, mtp_layer=replace(model.mtp_layer, mixer=attention))


def layer_names(layer: LayerSpec, hidden: int) -> Locations:
    names = dict(qwen_hybrid.layer_names(layer, hidden, by_key_head=False))
    rows = {role: shape[0] for role, _, shape in layer.mixer.tensors(hidden)}
    if "index_q" in rows:
        both = RunSparse.names["index_q"][0]
        names |= fused(both, index_q=rows["index_q"], index_k=rows["index_k"])
    if ngrams := layer.ngrams:
        shape = ngrams.streams * hidden, 1, ngrams.taps
        names["ngram_conv"] = Stored(Ngrams.names["ngram_conv"][0], shape=shape)
    return names


_USUAL = {**GatedStreams.names, **RunSparse.names, **Ngrams.names}
FLASH_NEXT = replace(
    qwen_hybrid.QWEN35,
    title="Qwen3.8-Flash-Next",
    model_types=("qwen4_exp", "qwen4_exp_text"),
    read=read,
    names={
        **qwen_hybrid.QWEN35.names,
        **{r: Stored(n, decode=plus_one) for r, (n, _) in _USUAL.items() if r.endswith("_norm")},
        **{role: Stored(_USUAL[role][0], limbs=True) for role in HASH_ROLES},
        "ngram_table": "ple.ple_embedding.ngram_embedding.shard_*.weight",
        "ngram_scale": Stored(_USUAL["ngram_scale"][0], optional=True),
        "mtp_embedding_merge": "/mtp.fc_embedding.weight",
        "mtp_hidden_merge": "/mtp.fc_hidden.weight",
    },
    layer_names=layer_names,
    gguf_names={},
)
QWEN4 = replace(FLASH_NEXT, title="Qwen4", model_types=("qwen4_moe", "qwen4_moe_text"))
