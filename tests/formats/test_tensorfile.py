"""Our safetensors headers against the library's, and malformed ones."""

import json
from random import Random

import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from ktformats.codecs.tiles import deal
from ktformats.errors import KtError
from ktformats.tensorfile import lay_out, parse_header

SHAPES = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)
TENSORS = st.lists(st.tuples(st.sampled_from(["U8", "BF16", "F32"]), SHAPES), min_size=1)


def parse(data):
    return parse_header(lambda offset, count: data[offset : offset + count], len(data), "file")


@given(TENSORS, st.integers())
def test_the_library_finds_what_we_lay_out(tensors, seed):
    layout = lay_out((f"t{i}", dtype, shape) for i, (dtype, shape) in enumerate(tensors))
    data = layout.header + Random(seed).randbytes(layout.size - len(layout.header))
    theirs = dict(safetensors.deserialize(data))
    for name, entry in layout.entries.items():
        stored = data[entry.offset : entry.offset + entry.size]
        assert theirs[name] == {"dtype": entry.dtype, "shape": list(entry.shape), "data": stored}
        assert entry.offset % 64 == 0 and parse(data)[name] == entry


def test_every_truncation_of_the_librarys_file_is_refused():
    values = torch.arange(6, dtype=torch.uint8).view(2, 3)
    data = save({"a": values, "b": torch.ones(2)}, {"format": "pt"})
    entry = parse(data)["a"]
    assert data[entry.offset : entry.offset + entry.size] == bytes(range(6))
    for size in range(len(data)):
        with pytest.raises(KtError, match="damaged"):
            parse(data[:size])


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "F4"},
        {"dtype": []},
        {"shape": [3]},
        {"shape": [-2, -2]},
        {"shape": [4.0]},
        {"shape": None},
        {"data_offsets": [4]},
        {"data_offsets": [-4, 0]},
        {"data_offsets": [4, 8]},
    ],
    ids=str,
)
def test_a_malformed_entry(fields):
    def file(changes):
        text = json.dumps({"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | changes})
        return len(text).to_bytes(8, "little") + text.encode() + bytes(4)

    assert parse(file({}))["a"].shape == (4,)
    with pytest.raises(KtError):
        parse(file(fields))


def test_tensors_that_share_bytes_are_refused_as_by_the_library():
    entry = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}
    text = json.dumps({"a": entry, "b": entry}).encode()
    data = len(text).to_bytes(8, "little") + text + bytes(4)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    with pytest.raises(KtError, match="b overlaps another tensor"):
        parse(data)


@given(st.integers(1, 120), st.integers(1, 16))
def test_dealing_covers_every_block_and_evens_out(blocks, takers):
    deals = [deal(blocks, takers, expert) for expert in range(takers)]
    for runs in deals:
        assert [block for run in runs for block in run] == list(range(blocks))
        assert max(map(len, runs)) - min(map(len, runs)) <= 1
    assert {sum(map(len, runs)) for runs in zip(*deals)} == {blocks}
