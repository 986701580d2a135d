"""`ktruntime plan`."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from ktformats.pack.reader import Pack
from ktruntime.config.options import EngineOptions
from ktruntime.hardware.machine_file import load_hardware, sized_hardware
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.plan import InsufficientMemoryError, RankSpec
from ktruntime.planning.planner import plan_hosts, plan_ranks
from ktruntime.planning.source import read_footprint
from paths import ROOT
from stepping import opened

DOCS = ROOT / "docs"


@pytest.fixture
def pack(tiny_pack):
    return tiny_pack("glm4_moe")


def test_loading_follows_the_plan(command, pack, caplog):
    planned = json.loads(command("plan", pack, "--json", "--context-length", 500))
    assert planned["estimated_decode_tok_s"] > planned["estimated_decode_tok_s_at_context"] > 0
    assert planned["estimated_first_token_s"] > 0 and not planned["assumed_rates"]
    caplog.set_level(logging.INFO, "ktruntime")
    with opened(pack, context=500) as model:
        loaded = model.context, 64 * model.pages, model.backend.thread_pool.threads
    assert loaded == (500, planned["kv_tokens"], planned["threads"])
    assert "Context: 500 tokens of the model's 1,024" in caplog.text


def test_the_estimate_waits_for_the_slowest_node(command, pack, hardware):
    planned = json.loads(command("plan", pack, "--json", *hardware()))
    assert planned["estimated_decode_tok_s"] == 20e9 / planned["bytes_per_token"]["total"]
    assert "not known" in command("plan", pack, *hardware({"nodes": [{"cores": 1, "free_gb": 8}]}))


def test_rates_that_a_file_does_not_state_are_named_as_assumed(command, pack, hardware):
    def planned(gpus=(), bandwidth=1e6, **rates):
        node = {"cores": 4, "free_gb": 8, "bandwidth_gb_s": bandwidth}
        file = hardware({"nodes": [node], "gpus": list(gpus), **rates})
        return json.loads(command("plan", pack, "--json", *file, *["--gpu-experts", 0] * len(gpus)))

    usual, slower = planned(), planned(core_product_gops=150, core_attention_gops=75)
    assert len(usual["assumed_rates"]) == 2 and not slower["assumed_rates"]
    assert slower["estimated_first_token_s"] == pytest.approx(2 * usual["estimated_first_token_s"])
    assert planned(bandwidth=None)["estimated_first_token_s"] is None

    gpu = {"free_gb": 8, "bandwidth_gb_s": 1000}
    assert planned([gpu])["assumed_rates"][1:] == [
        "50% of 150 TFLOPS on the GPU, a rate guessed from its bandwidth",
        "a bus of 25 GB/s",
    ]
    stated = planned([gpu | {"tensor_tflops": 80, "bus_gb_s": 50}], core_product_gops=100)
    assert stated["assumed_rates"] == ["50% of 80 TFLOPS on the GPU"]
    assert planned([{"free_gb": 8}])["estimated_decode_tok_s_at_context"] is None


def test_a_source_is_planned_from_its_config(command, checkpoint, pack, hardware):
    source = checkpoint("glm4_moe")[0]
    expected = command("plan", pack, *hardware())
    for name in (source, source / "config.json"):
        assert command("plan", name, "--to", "amxint8", *hardware()) == expected
    assert "amxint8 fits too" in command("plan", source, *hardware()) != expected


@pytest.mark.parametrize("stray", ['{"layers": []}', "[1]", ""])
def test_a_stray_manifest_makes_no_pack(command, checkpoint, hardware, ktconvert, tmp_path, stray):
    source = shutil.copytree(checkpoint("glm4_moe")[0], tmp_path / "source")
    expected = command("plan", source, "--to", "amxint8", *hardware())
    (source / "manifest.json").write_text(stray)
    assert command("plan", source, "--to", "amxint8", *hardware()) == expected
    assert "is not a pack" in command("generate", source, "Hi", status=1)
    for words in (["verify"], ["archive", "-o", tmp_path / "a"], ["export", "-o", tmp_path / "b"]):
        assert "is not a pack" in ktconvert(*words, source, status=1).stderr


def test_each_stage_can_start_from_the_files_listed_for_it(command, tiny_pack, hardware, tmp_path):
    pack, machine = tiny_pack("glm4_moe", mtp=True), hardware()
    planned = json.loads(command("plan", pack, "--json", "--pp", 2, "--tp", 2, *machine, *machine))
    assert [rank["stage"] for rank in planned["ranks"]] == [0, 0, 1, 1]
    first, second = (set(stage["files"]) for stage in planned["stages"])
    assert first | second == {"manifest.json", *Pack(pack).manifest.files}
    assert first & second == {"manifest.json", "config.json"}
    group, options = [], EngineOptions(pipeline_parallel_size=2)
    for index, names in enumerate((first, second)):
        (folder := tmp_path / str(index)).mkdir()
        for name in names:
            shutil.copy(pack / name, folder)
        stored = Pack(folder, whole=False).stored_parts()
        group.append(RankSpec(str(index), load_hardware(machine[1]), options, stored))
    plans = plan_ranks(Footprint.of_pack(Pack(pack)), group)
    assert [list(p.partition.layers) for p in plans] == [
        stage["layers"] for stage in planned["stages"]
    ]
    assert plans[0].footprint.drafts

    text = command("plan", folder, "--pp", 2, *machine)
    patterns = [line.split(" and ")[0] for line in re.findall("Files +(.*)", text)]
    for pattern, names in zip(patterns, (first, second), strict=True):
        listed = subprocess.check_output(["bash", "-c", f"echo {pattern}"], cwd=pack, text=True)
        weights = {name for name in names if name.endswith(".safetensors")}
        assert weights <= set(listed.split()) <= names
    assert "2 hardware files for 1 stage" in command("plan", pack, *machine, *machine, status=1)


def test_planning_imports_neither_torch_nor_numba(pack, hardware):
    script = (
        "import sys; from ktruntime.cli import main; main(standalone_mode=False); "
        "from ktruntime.planning import planner, source; "
        "footprint = source.read_footprint(sys.argv[2], None, None); "
        "assert len(planner.plan_hosts(footprint, [], planner.ModelOptions())) == 1; "
        "assert not {'torch', 'numba'} & sys.modules.keys()"
    )
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script, "plan", pack, *hardware()], check=True, env=env)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--dense int4", "formats are fixed"),
        ("--kt-method AMXINT4", "are amxint8, not amxint4"),
        ("--kt-numa-nodes 0,2", "may use: 0,1"),
        ("--kt-numa-nodes 0,0", "add --pools"),
        ("--device cuda", "0 usable NVIDIA"),
        ("--kt-num-gpu-experts 2", "no GPU, so leave out --gpu-experts."),
        ("--kt-num-gpu-experts 9", "a layer has 8"),
        ("--kt-gpu-experts-ratio 0.5", "leave out --gpu-experts-ratio"),
        ("--kt-gpu-experts-ratio 0.5 --gpu-experts 1", "not both"),
        ("--kt-expert-placement-strategy uniform", "leave out --expert-placement"),
        ("--kt-gpu-prefill-token-threshold 400", "leave out --gpu-prefill-threshold"),
        ("--kt-enable-dynamic-expert-update", "leave out --dynamic-experts"),
        ("--kt-max-deferred-experts-per-token 3", "at most 2"),
        ("--context 2000", "ends at 1,024"),
        ("--context 200 --max-total-tokens 100", "at least that many"),
        ("--tensor-parallel-size 64", "attention heads"),
        ("--pipeline-parallel-size 4", "can be at most 3"),
        ("--backend reference --threads 1", "takes no --threads"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(command, pack, hardware, flags, message):
    assert message in command("plan", pack, *hardware(), *flags.split(), status=1)


def test_bad_inputs_name_the_way_out(command, pack, hardware, tmp_path):
    for flags in ["--gpu", "24G"], ["--ram", "256"], ["--ram", "8G", *hardware()]:
        assert "--ram" in command("plan", pack, *flags, status=2)
    assert "is not a pack" in command("plan", tmp_path / "absent", status=1)
    assert "No such file" in command("plan", pack, "--hardware", tmp_path / "absent", status=1)
    for values, message in [
        ({"nodes": []}, "(nodes: "),
        ({"nodes": [{"cores": 2, "free_gb": -1}]}, "nodes.0.free_gb"),
        ({"nodes": [{"cores": 2, "free_gb": 1}], "gpu": []}, "(gpu: Extra"),
        ({"nodes": 2 * [{"id": 1, "cores": 2, "free_gb": 1}]}, "same id"),
    ]:
        assert message in command("plan", pack, *hardware(values), status=1)


def test_the_docs_show_what_plan_prints(command, shared_models, tmp_path, monkeypatch):
    page = (DOCS / "hardware.md").read_text()
    monkeypatch.chdir(tmp_path)
    for name, text in re.findall(r"(?s)`(\w+\.json)`:\n\n```json\n(.*?)```", page):
        Path(name).write_text(text)
    examples = re.findall(r"(?s)```console\n\$ ktruntime plan \S+/(\S+) (.*?)\n(.*?)```", page)
    assert len(examples) == 2
    for model, flags, shown in examples:
        assert command("plan", shared_models / model, *flags.split()) == shown


def test_flags_describe_a_machine_as_a_file_does(command, pack, hardware):
    machine = {"nodes": [{"cores": 6, "free_gb": 1500}], "gpus": 2 * [{"free_gb": 24}]}
    flags = "--ram", "1.5T", "--gpu", "24G", "--gpu", "24gb", "--cores", 6
    shown = command("plan", pack, "--tp", 2, *flags)
    assert shown == command("plan", pack, "--tp", 2, *hardware(machine)) and "cuda:1" in shown


def test_the_readme_gives_the_least_ram_that_fits(shared_models):
    table = (ROOT / "README.md").read_text().split("## How much RAM?")[1].split("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in re.findall(r"(?m)^\| .*", table)[1:]]
    assert len(rows) > 10

    def fits(footprint, ram, gpus):
        hosts = [sized_hardware(ram * 10**9, gpus, 16)]
        with suppress(InsufficientMemoryError):
            return bool(plan_hosts(footprint, hosts, EngineOptions(context="32k"), advise=False))

    for name, *cells in rows:
        int4 = read_footprint(str(shared_models / name), None, None)
        two, three, eight = ((int4.recoded(expert=c), []) for c in ("trellis2", "trellis3", "int8"))
        columns = two, three, (int4, []), (int4, [24 * 10**9]), eight
        for cell, (footprint, gpus) in zip(cells, columns, strict=True):
            least = int(cell) if cell.isdigit() else None
            assert not fits(footprint, (least or 2000) - 1, gpus), name
            assert not least or fits(footprint, least, gpus), name
