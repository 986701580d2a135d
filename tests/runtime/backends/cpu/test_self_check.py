"""Wrong kernels are found at start, and replaced or refused."""

import logging
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import tiny
from ktformats.errors import KtError
from ktformats.pack.manifest import describe_file, write_manifest
from ktformats.pack.reader import Pack
from ktkernels import isa
from ktkernels.codecs import CODEC_KERNELS
from ktkernels.compiler.native import Kernel
from ktkernels.compiler.pointers import ByteRows, FloatRows
from ktkernels.isa import INSTRUCTION_SETS, KernelSet
from ktkernels.isa.product import Matrix
from ktkernels.threads.thread_pool import ThreadPool
from ktkernels.threads.topology import deal_threads, read_topology
from ktruntime.backends import self_check
from ktruntime.backends.attention_probes import CAPACITY
from ktruntime.backends.cpu import self_check as cpu_check
from ktruntime.backends.cpu.backend import CpuBackend
from ktruntime.backends.cpu.cache import CpuCache
from ktruntime.backends.cpu.experts import CpuExperts
from ktruntime.backends.loader import PackReader
from ktruntime.loading import NATIVE
from runtime.platforms import unchecked
from stepping import opened, random_ids, run

IDS = random_ids(40, tiny.VOCAB)


@pytest.fixture
def pack(tiny_pack, monkeypatch):
    monkeypatch.delenv("KTKERNELS_ISA", raising=False)
    return tiny_pack("glm4_moe")


def logits(pack, **options):
    with opened(pack, **options) as model:
        return run(model, IDS)


@Kernel
def garbage(w: Matrix, x: ByteRows, tokens: int, out: FloatRows) -> None:
    for token in range(tokens):
        for row in range(16 * w.panels):
            out.row(token)[row] = w.scales[row]


def spoil(monkeypatch, *names):
    for name in names:
        monkeypatch.setitem(INSTRUCTION_SETS, name, lambda: None)
        for codec in CODEC_KERNELS.values():
            monkeypatch.setitem(codec.multiply, name, garbage)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]


@pytest.mark.parametrize("kv_bits", [8, 16])
@pytest.mark.parametrize("family", ["glm_moe_dsa_shared", "granitemoe"])
def test_right_kernels_pass_at_a_third_of_the_bounds(tiny_pack, family, kv_bits):
    pack, pool = Pack(tiny_pack(family)), ThreadPool(deal_threads(read_topology()))
    check = self_check.SelfCheck(pack, kv_bits)
    strict = [replace(probe, bound=probe.bound / 3) for probe in check.probes]
    with closing(CpuBackend(PackReader(pack, check=False), pool, CAPACITY, kv_bits)) as ops:
        assert check.load(ops, strict)() is None


def test_a_passed_check_leaves_no_trace(pack, caplog):
    state = torch.get_rng_state(), torch.get_num_threads()
    with opened(pack):
        assert not warnings(caplog)
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == torch.get_num_threads()


@pytest.mark.parametrize("wrong, tokens", [("few_tokens", 1), ("many_tokens", self_check.TOKENS)])
def test_either_half_of_amx_failing_falls_back_loudly(pack, monkeypatch, caplog, wrong, tokens):
    expected, faulty = logits(pack), KernelSet("amx", "few_tokens", 32)
    for codec in CODEC_KERNELS.values():
        for half, name in ("few_tokens", "few_tokens"), ("many_tokens", "amx"):
            kernel = garbage if half == wrong else codec.multiply["portable"]
            monkeypatch.setitem(codec.multiply, name, kernel)
    monkeypatch.setattr(cpu_check, "choose_kernels", lambda: faulty)
    assert torch.equal(logits(pack), expected)
    (warning,) = warnings(caplog)
    assert "The amx kernels failed" in warning and f"at {tokens} token(s)" in warning

    with opened(pack, unchecked(NATIVE, faulty)) as model:  # the control
        assert not torch.allclose(run(model, IDS, [1, 39]), expected, atol=0.1)


def test_the_fallback_goes_down_to_the_portable_kernel(pack, monkeypatch, caplog):
    expected = logits(pack)
    spoil(monkeypatch, "amx", "avx512vnni", "avx2")
    monkeypatch.setattr(cpu_check, "choose_kernels", lambda: KernelSet("amx"))
    assert torch.equal(logits(pack), expected)
    assert [text.split()[-2] for text in warnings(caplog)] == ["avx512vnni", "avx2", "portable"]

    spoil(monkeypatch, "portable")
    with pytest.raises(KtError, match=r"portable kernels failed.*No others are left"):
        logits(pack)


def test_forced_kernels_that_fail_are_not_replaced(pack, monkeypatch):
    spoil(monkeypatch, "avx2")
    monkeypatch.setenv("KTKERNELS_ISA", "avx2")
    with pytest.raises(KtError, match=r"avx2 kernels failed.*Unset KTKERNELS_ISA"):
        logits(pack)


def test_wrong_experts_or_attention_refuse_the_start(pack, monkeypatch):
    monkeypatch.setenv("KTKERNELS_ISA", isa.choose_kernels().name)
    attend, submit = CpuCache.attend, CpuExperts.submit
    monkeypatch.setattr(
        CpuCache, "attend", lambda c, q, k, v, s, *rest: attend(c, q, k, v, 1.05 * s, *rest)
    )
    with pytest.raises(KtError, match="self-check: attention"):
        logits(pack)
    monkeypatch.setattr(CpuExperts, "submit", lambda e, x, r: submit(e, x[:1].expand_as(x), r))
    with pytest.raises(KtError, match="self-check: an expert of layer-001"):
        logits(pack)


def test_damaged_weights_are_not_blamed_on_the_kernels(pack, tmp_path, caplog):
    copy, name = Pack(shutil.copytree(pack, tmp_path / "pack")), "layer-001.experts-0.safetensors"
    with (copy.folder / name).open("r+b") as file:
        file.seek(copy.entries("layer-001", name)["0.down.scales"].offset)
        file.write(np.float32("nan").tobytes())
    with pytest.raises(KtError, match=f"{name} does not match its checksum"):
        logits(copy.folder)
    files = copy.manifest.files | {name: describe_file(copy.folder / name)}
    write_manifest(copy.folder, copy.manifest.model_copy(update={"files": files}))
    with pytest.raises(KtError, match="layer-001 has weights that are not finite"):
        logits(copy.folder)
    assert not warnings(caplog)
