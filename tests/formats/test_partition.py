"""What the ranks hold must add up to the model, for the released shapes too."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from ktformats.codecs.tiles import BLOCK, blocks
from ktformats.errors import KtError
from ktformats.families import read_architecture
from ktformats.partition import Partition
from ktformats.parts import model_parts


def released(shared_models, name):
    return read_architecture(json.loads((shared_models / name / "config.json").read_text()))


def last_layers(model, size):
    layer = model_parts(replace(model, layers=model.layers[-1:]))[1]
    return [Partition(rank, size).parts([layer])[0].tensors for rank in range(size)]


@pytest.mark.parametrize("size", [2, 3, 4, 7, 8, 16])
@pytest.mark.parametrize(
    "name", ["DeepSeek-R1", "GLM-4.7", "GLM-5", "MiniMax-M2.7", "Qwen3-30B-A3B"]
)
def test_every_input_column_and_expert_block_is_on_one_rank(shared_models, name, size):
    ranks = last_layers(model := released(shared_models, name), size)
    for role in {"o", "shared_down"} & ranks[0].keys():
        runs = [tensors[role].held[1] for tensors in ranks]
        assert all(runs) and [i for run in runs for i in run] == [*range(ranks[0][role].shape[1])]
        if blocks(runs[-1].stop) >= size:
            assert all(run.start % BLOCK == 0 for run in runs)
    loads = Counter()
    for expert in range(model.router.experts):
        runs = [tensors["down"].held_blocks(expert) for tensors in ranks]
        assert [block for run in runs for block in run] == [*range(blocks(model.moe.width))]
        loads.update(dict(enumerate(map(len, runs))))
    assert max(loads.values()) - min(loads.values()) <= 1


def test_a_shared_expert_of_twelve_blocks_goes_unevenly_to_eight_ranks(shared_models):
    ranks = last_layers(released(shared_models, "GLM-4.7"), 8)
    assert [len(tensors["shared_gate"].held[0]) for tensors in ranks] == [256] * 4 + [128] * 4


def test_a_rank_needs_a_head(shared_models):
    with pytest.raises(KtError, match="32 attention heads"):
        last_layers(released(shared_models, "Qwen3-30B-A3B"), 33)
