"""Experts that stay on disk give the bits of loaded ones."""

import os
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch

import tiny
from ktformats.errors import KtError
from ktformats.pack.layout import shard_file
from ktformats.pack.reader import Pack
from ktformats.partition import Partition
from ktkernels.threads.memory import Arena
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.cuda.loading import load_on_gpu
from ktruntime.backends.cuda.plain import PlainKernels
from ktruntime.backends.loader import PackReader
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import read_hardware
from ktruntime.loading import Platform
from ktruntime.model.backend import Routing
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.gpu_memory import gpu_settings
from ktruntime.planning.planner import plan_hosts
from pack_edits import flip_byte
from runtime.backends.cuda.hybrid import CAPACITY, thread_pool_of
from runtime.backends.cuda.simulated import Simulated
from runtime.platforms import unchecked
from stepping import opened, random_ids, run

LAYER, IDS = "layer-001", random_ids(44, tiny.VOCAB)


def reader_of(pack, mapped):
    reader = PackReader(pack, check=True)
    reader.mapped = mapped
    return reader


def layer_outputs(pack, mapped, pools=1, after_loading=lambda experts: None):
    """Of one layer's experts, for many tokens and then for one."""
    reader = reader_of(pack, {LAYER: mapped} if mapped else {})
    with closing(CpuBackend(reader, thread_pool_of(pools), CAPACITY, 16)) as ops:
        experts, seed = ops.experts(pack.parts[LAYER]), torch.Generator().manual_seed(0)
        ops.finish_loading()
        after_loading(experts)
        x, weights = (torch.randn(20, n, generator=seed) for n in (experts.hidden, 2))
        routing = Routing((torch.arange(40).int() % experts.count).view(20, 2), weights)
        step = ops.record(lambda _: experts.submit(x, routing)(), 20)
        return torch.cat([step(rows).clone() for rows in (1, 20)])


@pytest.mark.parametrize(
    ("family", "to", "shards"),
    [("mixtral", "amxint4", 2), ("mixtral", "amxint8", 1), ("gpt_oss", "amxint8", 2)],
)
def test_any_shards_pools_and_ranks_give_the_same_bits(tiny_pack, family, to, shards):
    whole = Pack(tiny_pack(family, to, shards))
    for pools, rank, size in (1, 0, 1), (2, 0, 1), (4, 0, 1), (1, 1, 2), (2, 2, 4):
        pack = whole.holding(Partition(rank, size).parts(whole.parts.values()))
        expected = layer_outputs(pack, [], pools)
        assert expected.any() and torch.equal(layer_outputs(pack, [1, 2, 5], pools), expected)


def test_mapped_experts_are_checked_and_then_read_from_their_files(tiny_pack, tmp_path):
    pack = Pack(shutil.copytree(tiny_pack("mixtral", "amxint4"), tmp_path / "pack"))
    path, expected = pack.folder / shard_file(LAYER, 0), layer_outputs(pack, [])
    original = path.read_bytes()

    def rename_another_over(_):  # as `ktconvert --force` does
        (new := tmp_path / "new").write_bytes(bytes(len(original)))
        new.replace(path)

    def zero_the_last_scales(_):
        with path.open("r+b") as file:
            file.seek(-64, os.SEEK_END)
            file.write(bytes(64))

    for change, same in (rename_another_over, True), (zero_the_last_scales, False):
        assert torch.equal(layer_outputs(pack, range(8), 1, change), expected) == same
        path.write_bytes(original)
    flip_byte(path)
    with pytest.raises(KtError, match="does not match its checksum"):
        layer_outputs(pack, range(8))


def test_a_gpu_streams_mapped_experts_and_pins_only_the_others(tiny_pack):
    pack, results = Pack(tiny_pack("mixtral", "amxint4")), []
    streamed = {"gpu_prefill_threshold": 30, "gpu_prefill_tokens": 64}
    options = ModelOptions(**streamed, chunk_size=CAPACITY.chunk_size, cuda_graphs=False)
    settings = replace(gpu_settings(pack.architecture, options, 4, 1), ring_bytes=1 << 20)
    for mapped in {}, {"layer-000": [4, 7], LAYER: [3, 5, 6]}:
        device, rest = Simulated(), (CAPACITY, thread_pool_of(2), reader_of(pack, mapped))
        model = load_on_gpu(device, PlainKernels(device), settings, *rest, check=lambda *_: None)
        with closing(model):
            pinned = sum(map(len, device.registered))
            results.append((run(model, IDS, [40, 4]), pinned))  # streamed, and on the CPU
            size = model.backend.layers[LAYER].host.size
    (expected, all_pinned), (logits, pinned) = results
    assert torch.equal(logits, expected) and all_pinned - pinned > 4.5 * size


def test_a_pack_larger_than_ram_starts_within_it(tiny_pack, monkeypatch, caplog):
    pack, taken, array = tiny_pack("mixtral", "amxint4", num_hidden_layers=6), [], Arena.array
    options = {"kv_tokens": 64, "chunk_size": 16, "threads": 1}
    hardware = read_hardware()
    (whole,) = plan_hosts(Footprint.of_pack(Pack(pack)), [hardware], ModelOptions(**options))
    missing = whole.host.experts // 8
    short = Platform(lambda _: replace(hardware, available=whole.host.total - missing))

    def counting(arena, *arguments):
        taken.append((result := array(arena, *arguments)).nbytes)
        return result

    monkeypatch.setattr(Arena, "array", counting)
    sizes, logits = [], []
    for platform in Platform(lambda _: hardware), short:
        assert "Mapped" not in caplog.text
        taken.clear()
        with opened(pack, unchecked(platform), **options) as model:
            logits.append(run(model, IDS, [16, 16, 1]))
            sizes.append(sum(taken))
    assert torch.equal(*logits) and sizes[0] - sizes[1] > missing
    assert "of 48 experts" in caplog.text and "ms to each token" in caplog.text
