"""The planner's arithmetic against the files on disk and the memory that loading takes."""

import json

import pytest

import tiny
from ktformats.pack.layout import dense_file, shard_file
from ktformats.pack.reader import Pack
from ktformats.partition import Partition
from ktkernels.threads.memory import Arena
from ktruntime.config.options import ModelOptions
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.planner import plan_hosts
from ktruntime.planning.source import read_footprint
from stepping import opened, random_ids, run

FAMILIES = "glm_moe_dsa_shared", "glm4_moe", "granitemoe"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_foretells_the_bytes_of_its_pack(checkpoint, tiny_pack, family):
    pack = Pack(tiny_pack(family))
    files = [(part, n) for part in pack.parts for n in pack.manifest.files if n.startswith(part)]

    def size(files):
        entries = (pair for part, file in files for pair in pack.entries(part, file).items())
        return sum(entry.size for name, entry in entries if not name.startswith("padding"))

    dense = size((part, dense_file(part)) for part in pack.parts if pack.files(part))
    foretold = read_footprint(str(checkpoint(family)[0]), "amxint8", None)
    for footprint in (Footprint.of_pack(pack), foretold):
        assert footprint.embedding + footprint.dense == dense
        assert footprint.experts(pack.manifest.shards) == size(files) - dense

    # Tensor ranks deal out an expert's blocks as the pack's shards do.
    for rank in range(shards := pack.manifest.shards):
        own = [(part, file) for part, file in files if file == shard_file(part, rank)]
        assert foretold.held_by(Partition(rank, shards)).experts() == size(own)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("settings", [{"chunk_size": 1024}, {"chunk_size": 100, "pools": 2}])
def test_a_full_context_runs_in_the_memory_announced(tiny_pack, monkeypatch, family, settings):
    folder, settings = tiny_pack(family), settings | {"kv_tokens": 1088}
    options = ModelOptions(**settings)
    announced = plan_hosts(Footprint.of_pack(Pack(folder)), [], options)[0].host
    taken, array = [], Arena.array

    def counting(arena, *arguments):
        taken.append((arena, (result := array(arena, *arguments)).nbytes))
        return result

    monkeypatch.setattr(Arena, "array", counting)
    with opened(folder, **settings) as model:
        assert run(model, random_ids(model.context, tiny.VOCAB)).isfinite().all()
        arenas = [model.backend.thread_pool.shared, *model.backend.thread_pool.arenas]
    total = sum(size for arena, size in taken if arena in arenas)
    assert announced.total / 2 < total <= announced.total


@pytest.mark.parametrize(
    ("quantization", "format"),
    [
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}, "mxfp4"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "int4"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quantized_layers": {"mlp.experts": {"quant_algo": "W4A16_NVFP4"}}}, "nvfp4"),
        ({"quantized_layers": {"mlp.shared_experts": {"quant_algo": "NVFP4"}}}, "int4"),
        ({"quant_method": "fp8"}, "int4"),
        (None, "int4"),
    ],
)
def test_experts_released_in_fp4_are_planned_so(shared_models, tmp_path, quantization, format):
    config = json.loads((shared_models / "gpt-oss-20b/config.json").read_text())
    (path := tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization})
    )
    assert read_footprint(str(path), None, None).formats("expert") == [format]
    larger = read_footprint(str(path), "amxint8", None)
    assert larger.formats("expert") == ["int8"]
    assert larger.recoded(expert="int4").formats("expert") == [format]  # what advice tries
