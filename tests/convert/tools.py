"""What the converter's tests share."""

import gzip
import json
import math
import os
import re
import shutil
from itertools import filterfalse

import tiny
from ktconvert.convert import Conversion
from ktconvert.flags import recipe_from_flags
from ktconvert.mapping.keymap import map_keys
from ktconvert.sources.files import open_folder
from ktconvert.sources.safetensors.source import SafetensorsSource
from ktformats.tensorfile import ITEM_BYTES

# A Mixtral for tests in which the weights play no part
SMALLEST = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SMALLEST |= {"num_local_experts": 2}
# The ends of the names of tensors whose first axis counts the experts
BY_EXPERT = ".gate.weight", ".gate.bias", "correction_bias", ".gate_up_proj", ".down_proj"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change, shards=1):
    tensors = tiny.read_tensors(folder)
    change(tensors)
    tiny.write_tensors(folder, tensors, shards)


def distance(values, reference):
    return float((values - reference).norm() / reference.norm())


def read_listing(folder, experts=None):
    """A layer's experts are alike, so a test may keep only the first few, and their routers."""
    text = gzip.decompress((folder / "tensors.tsv.gz").read_bytes()).decode()
    lines = text.splitlines()
    if experts:
        kept = "|".join(map(str, range(experts)))
        lines = filterfalse(re.compile(rf"\.experts\.(?!(?:{kept})\.)\d").search, lines)
    listing = {}
    for name, dtype, sizes in (line.split("\t") for line in lines):
        listing[name] = dtype, (shape := [int(size) for size in sizes.split(",")])
        if experts and name.endswith(BY_EXPERT):
            shape[0] = experts
    return listing


def conversion_that_calls(hook, source, output, to, **flags):
    """With each tensor's spec, before it is read. The pack has two shards."""

    class Hooked(SafetensorsSource):
        def read(self, spec, *where):
            hook(spec)
            return super().read(spec, *where)

    keymap = map_keys(Hooked(open_folder(source)))
    return Conversion(keymap, recipe_from_flags(to, 2, **flags)(keymap), output, force=False)


def write_sparse(folder, listing, per_shard=600):
    """Files of the listed tensors, all zeros, which take no disk beyond their headers."""
    folder.mkdir(exist_ok=True)
    names, homes = list(listing), {}
    for first in range(0, len(names), per_shard):
        file, header, end = f"model-{first // per_shard:05}.safetensors", {}, 0
        for name in names[first : first + per_shard]:
            dtype, shape = listing[name]
            start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            homes[name] = file
        text = json.dumps(header).encode()
        (folder / file).write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(folder / file, 8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def sparse_release(released, folder, listing):
    write_sparse(folder, listing)
    shutil.copy(released / "config.json", folder)
    tiny.tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def wide_checkpoint(folder, layers, experts, **settings):
    """Block FP8 zeros, with experts of DeepSeek's size."""
    sizes = {"hidden_size": 7168, "intermediate_size": 2048, "head_dim": 32}
    counts = {"num_hidden_layers": layers, "num_local_experts": experts, "num_experts_per_tok": 1}
    tiny.write_small_files(folder, tiny.config("mixtral", **sizes | counts | settings))
    shapes = {name: [tiny.VOCAB, 7168] for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm"] = [7168]
    layer = {
        "input_layernorm": [7168],
        "post_attention_layernorm": [7168],
        "self_attn.q_proj": [128, 7168],
        "self_attn.k_proj": [64, 7168],
        "self_attn.v_proj": [64, 7168],
        "self_attn.o_proj": [7168, 128],
        "block_sparse_moe.gate": [experts, 7168],
    }
    for expert in range(experts):
        for name, shape in {"w1": [2048, 7168], "w3": [2048, 7168], "w2": [7168, 2048]}.items():
            layer[f"block_sparse_moe.experts.{expert}.{name}"] = shape
    shapes |= {f"model.layers.{i}.{name}": s for i in range(layers) for name, s in layer.items()}
    listing = {}
    for name, shape in shapes.items():
        listing[f"{name}.weight"] = ("F8_E4M3" if ".experts." in name else "BF16", shape)
        if ".experts." in name:
            listing[f"{name}.weight_scale_inv"] = ("F32", [size // 128 for size in shape])
    write_sparse(folder, listing)
    return folder
