"""What the converter's tests share."""

import gzip
import json
import math
import os
import shutil

import tiny

ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F16": 2, "F32": 4, "I32": 4}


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


def read_listing(folder):
    with gzip.open(folder / "tensors.tsv.gz", "rt") as file:
        rows = [line.split("\t") for line in file.read().splitlines()]
    return {name: (dtype, [int(n) for n in shape.split(",")]) for name, dtype, shape in rows}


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
