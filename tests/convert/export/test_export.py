"""The oracle is kt-kernel: its loader, its kernels and its own quantizer."""

import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

import tiny
from convert.tools import contents, distance, edit_tensors
from forks import run_script
from ktconvert.convert import convert
from ktconvert.export import amx
from ktconvert.export import ktransformers as export_folder
from pack_edits import flip_byte
from peak_memory import MB

ROLES = ("gate", "up", "down")
MODEL = {"family": "glm4_moe", "mtp": "own", "moe_intermediate_size": 384, "gaussian": True}
MTP_LAYER = 3


needs_kt_kernel = pytest.mark.skipif(
    not (find_spec("kt_kernel") and "avx512bw" in Path("/proc/cpuinfo").read_text()),
    reason="it needs AVX-512, and kt-kernel: pip install --no-deps kt-kernel==0.7.2",
)


def kt_kernel(folder, shards, cases):
    torch.save((shards, cases), file := folder / "cases.pt")
    status, log = run_script(Path(__file__).with_name("kt_layer.py"), file, seconds=120)
    if status == 77:
        pytest.skip("this build of kt-kernel lacks the AMX formats")
    assert status == 0, log[-2000:]
    return torch.load(file)


def layer_case(source, layer, bits):
    """A layer's input, its weights in the source, and its output in float32."""
    tensors, random = tiny.read_tensors(source), torch.Generator().manual_seed(0)
    name = f"model.layers.{layer}.mlp.experts.{{}}.{{}}_proj.weight"
    count = sum(name.format(expert, "up") in tensors for expert in range(64))
    weights = {r: torch.stack([tensors[name.format(e, r)] for e in range(count)]) for r in ROLES}
    gate, up, down = (weights[role].float() for role in ROLES)
    x = torch.randn(32, gate.shape[2], generator=random).bfloat16()
    shares, ids = torch.rand(32, count, generator=random).topk(2)
    every = (silu(x.float() @ gate.mT) * (x.float() @ up.mT)) @ down.mT
    expected = (every[ids, torch.arange(32)[:, None]] * shares[..., None]).sum(1)
    case = {"x": x, "ids": ids, "shares": shares, "layer": layer, "bits": bits}
    return case | {"experts": count, "width": gate.shape[1]}, weights, expected


@needs_kt_kernel
@pytest.mark.parametrize(("bits", "shards"), [(4, 3), (8, 2)])
def test_kt_kernel_computes_an_exported_layer(
    ktconvert, checkpoint, tiny_pack, big_tmp_path, monkeypatch, bits, shards
):
    monkeypatch.setattr(export_folder, "JOB_WEIGHTS", 1)  # runs of rows that straddle shards
    source, pack = checkpoint(**MODEL)[0], tiny_pack(to=f"amxint{bits}", **MODEL)
    direct, twice = big_tmp_path / "direct", big_tmp_path / "twice"
    said = ktconvert("export", pack, "-o", direct, "--numa", shards, "--source", source).stdout
    assert f"--kt-method AMXINT{bits} --kt-threadpool-count {shards}" in said
    ktconvert("export", pack, "-o", twice, "--numa", shards)
    cases, expected = [], []
    for layer in (1, MTP_LAYER):
        case, weights, output = layer_case(source, layer, bits)
        cases += [case | weights, case | {"folder": str(direct)}, case | {"folder": str(twice)}]
        cases += [case | {"folder": str(direct), "layer": 2}]
        expected.append(output)
    outputs = kt_kernel(big_tmp_path, shards, cases)
    for exact, (theirs, ours, from_pack, wrong_layer) in zip(expected, (outputs[:4], outputs[4:])):
        own_error = distance(theirs, exact)
        assert own_error < {4: 0.35, 8: 0.05}[bits]
        assert torch.equal(ours, theirs)
        assert distance(from_pack, exact) < 2**0.5 * own_error  # two roundings, neither coarser
        assert distance(wrong_layer, exact) > 1


@needs_kt_kernel
def test_kt_kernel_reads_rows_longer_than_a_panel(ktconvert, checkpoint, tiny_pack, big_tmp_path):
    model = {"family": "qwen3_moe", "hidden_size": 3840, "moe_intermediate_size": 256}
    model |= {"num_hidden_layers": 1, "mlp_only_layers": [], "decoder_sparse_step": 1}
    source, cases = checkpoint(**model)[0], []
    for bits in (4, 8):
        options = ("--to", f"amxint{bits}", "--numa", 1, "--source", source)
        ktconvert("export", tiny_pack(**model), "-o", big_tmp_path / str(bits), *options)
        case, weights, _ = layer_case(source, 0, bits)
        cases += [case | weights, case | {"folder": str(big_tmp_path / str(bits))}]
    theirs4, ours4, theirs8, ours8 = kt_kernel(big_tmp_path, 1, cases)
    assert torch.equal(theirs4, ours4) and torch.equal(theirs8, ours8)
    assert not torch.equal(ours4, ours8)


@pytest.mark.parametrize(
    ("bits", "row", "column", "place", "byte"),
    [
        (4, 17, 70, 1094, 0x70),
        (4, 200, 4001, 809505, 0x07),
        (8, 17, 70, 3142, 127),
        (8, 200, 4001, 1618465, 127),
    ],
)
def test_known_positions(bits, row, column, place, byte):
    values = np.zeros((256, 7168), np.float32)
    values[row, column] = 3
    stored = amx.tile(amx.quantize(values, bits)[0], bits).ravel()
    assert np.flatnonzero(stored).tolist() == [place] and stored[place] == byte


@pytest.mark.parametrize("size", [0, 1e-42, 1e-36, 1, 1e30])
def test_no_code_is_one_that_kt_kernel_cannot_negate(size):
    values = np.float32([[-size, size, size / 3]])
    assert amx.quantize(values, 4)[0].min() >= -112 and amx.quantize(values, 8)[0].min() >= -127


def test_the_stated_error_is_the_true_one(ktconvert, checkpoint, tiny_pack, big_tmp_path):
    """The weights are found again by tiling their own positions."""
    source, pack = checkpoint(**MODEL)[0], tiny_pack(to="amxint4", **MODEL)
    options = ("--to", "amxint8", "--numa", 1)
    said = ktconvert("export", pack, "-o", big_tmp_path / "out", *options).stdout
    exported, weights = tiny.read_tensors(big_tmp_path / "out"), layer_case(source, 1, 8)[1]
    errors = []
    for expert, exact in enumerate(weights["up"].float()):
        key = f"blk.1.ffn_up_exps.{expert}.numa.0"
        scales = np.repeat(exported[f"{key}.scale"].numpy(), exact.shape[1])
        places = np.arange(exact.numel()).reshape(exact.shape)
        digits = [amx.tile((places >> n).astype(np.uint8), 8).astype(int) << n for n in (0, 8, 16)]
        order = sum(digits).ravel()
        values = torch.from_numpy(exported[f"{key}.weight"].numpy() * scales[order])
        errors.append(distance(values, exact.flatten()[order]))
    stated = float(re.search(r"about ([\d.]+)% from the source", said)[1]) / 100
    assert stated == pytest.approx(np.mean(errors), rel=0.05) and "--source avoids" in said
    assert "--kt-method AMXINT8 --kt-threadpool-count 1" in said


def test_mtp_layers_from_another_checkpoint(ktconvert, checkpoint, big_tmp_path):
    body, donor = checkpoint("glm4_moe")[0], checkpoint("glm4_moe", mtp="own")[0]
    convert(body, pack := big_tmp_path / "pack", "amxint8", mtp_from=donor)
    said = ktconvert("export", pack, "-o", big_tmp_path / "a", "--source", body).stdout
    assert "2 came from the source" in said and "--mtp-from avoids" in said
    options = ("--source", body, "--mtp-from", donor)
    assert "3 came from" in ktconvert("export", pack, "-o", big_tmp_path / "b", *options).stdout


def test_refusals_leave_nothing(ktconvert, checkpoint, tiny_pack, pack, editable, big_tmp_path):
    def refusal(*args):
        message = ktconvert("export", *args, "-o", big_tmp_path / "out", status=1).stderr
        assert not (big_tmp_path / "out").exists()
        return message

    assert "Give --numa one of 1, 3." in refusal(tiny_pack(to="amxint4", **MODEL))
    assert "Add --to amxint8" in refusal(pack)
    fit = (pack, "--to", "amxint8", "--numa", 5)
    assert "another model" in refusal(*fit, "--source", checkpoint("minimax_m2")[0])
    assert "embedding differs" in refusal(*fit, "--source", checkpoint("mixtral", seed=1)[0])
    name, source = "model.layers.1.block_sparse_moe.experts.3.w2.weight", editable("mixtral")
    edit_tensors(source, lambda tensors: tensors[name][0].fill_(torch.nan))
    assert "expert 3 down differs" in refusal(*fit, "--source", source)
    flip_byte(pack / "layer-001.experts-1.safetensors")
    assert "does not match its checksum" in refusal(*fit)


@pytest.mark.parametrize("tuned", ["experts.3.w2", "o_proj"])
def test_a_light_fine_tune_is_refused(ktconvert, tiny_pack, editable, output, tuned):
    """It changes one matrix of a layer by 1%, and the pack's rounding changes an expert by 7%."""
    source, generator = editable("mixtral"), torch.Generator().manual_seed(0)
    command = "export", tiny_pack("mixtral", "amxint4"), "--to", "amxint8", "--numa", 1
    ktconvert(*command, "--source", source, "-o", output / "own")

    def tune(tensors):
        weights = next(t for name, t in tensors.items() if "layers.1" in name and tuned in name)
        weights += 0.01 * weights.std() * torch.randn(weights.shape, generator=generator)

    edit_tensors(source, tune)
    message = ktconvert(*command, "--source", source, "-o", output / "mix", status=1).stderr
    assert "may be a fine-tune" in message and not (output / "mix").exists()
    message = ktconvert("verify", command[1], "--against", source, status=1).stderr
    assert "may be a fine-tune" in message


def test_nothing_is_overwritten(ktconvert, pack):
    before = contents(pack)
    result = ktconvert("export", pack, "-o", pack, "--to", "amxint8", "--numa", 1, status=1)
    assert "never overwritten" in result.stderr and contents(pack) == before


@pytest.mark.large
def test_memory_is_flat_in_experts(wide, peak_memory, big_tmp_path):
    def peak(count):
        options = "-o", big_tmp_path / str(count), "--to", "amxint8", "--threads", 2
        return peak_memory("export", wide(1, count).pack, *options)

    assert peak(6) < peak(2) + 80 * MB  # holding the exported layer would add 176 MB
