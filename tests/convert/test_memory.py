"""The converter's memory follows its workers, not the layer or the model."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

import tiny
from convert.tools import write_sparse
from ktconvert.report import describe_pack
from ktformats.pack import Pack

MB = 1_000_000


def peak_memory(*args):
    """Of a Python process, in bytes that are not file cache."""
    peak = 0
    with subprocess.Popen([sys.executable, "-c", *map(str, args)]) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon:"):
                    peak = max(peak, 1024 * int(line.split()[1]))
            time.sleep(0.01)
    assert process.returncode == 0
    return peak


def converting(source, output):
    options = ("-o", output, "--to", "amxint4", "--numa", "2", "--threads", "2")
    return peak_memory("from ktconvert.cli import main; main()", source, *options)


def wide_checkpoint(folder, layers, experts):
    """Block FP8 zeros, with experts of DeepSeek's size."""
    sizes = {"hidden_size": 7168, "intermediate_size": 2048, "head_dim": 32}
    counts = {"num_hidden_layers": layers, "num_local_experts": experts, "num_experts_per_tok": 1}
    tiny.write_small_files(folder, tiny.config("mixtral", **sizes, **counts))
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


def test_the_probe_sees_memory():
    assert peak_memory("import time; held = b'x' * 300_000_000; time.sleep(0.3)") > 300 * MB


@pytest.mark.large
def test_memory_is_flat_in_experts_and_layers(big_tmp_path):
    def peak(layers, experts):
        folder = wide_checkpoint(big_tmp_path / f"{layers}-{experts}", layers, experts)
        return converting(folder, folder / "pack")

    few, more_experts, more_layers = peak(1, 2), peak(1, 20), peak(8, 2)
    assert few < (1000 + 2 * 200) * MB
    # Holding even the quantized experts would add 350 MB.
    assert max(more_experts, more_layers) < few + 80 * MB


@pytest.mark.granite
def test_granite(granite_source, output):
    assert converting(granite_source, output) < 1500 * MB
    assert describe_pack(Pack(output))["bits_per_expert_weight"] <= 4.6
