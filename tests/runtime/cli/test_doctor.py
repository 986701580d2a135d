"""`ktruntime doctor`, and its checks on written trees."""

import errno
import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ktkernels.threads.topology import Pool
from ktruntime.cli.doctor import examine as doctor
from ktruntime.cli.doctor import host
from ktruntime.loading import Platform
from ktruntime.planning.speed import measure_bandwidth
from stepping import opened
from sysfs import GB, machine


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("KTKERNELS_ISA", raising=False)
    monkeypatch.setattr(host, "bind", lambda *_: 0)


def examine(tree, rates=None):
    hardware = tree.hardware()
    hardware = replace(hardware, bandwidth=dict.fromkeys(hardware.free, 100 * GB) | (rates or {}))
    checks = host.nodes, host.memory, host.container
    return {each.name: each for check in checks for each in check(hardware, tree.root)}


def complaints(findings):
    assert all((finding.status == "ok") != bool(finding.fix) for finding in findings.values())
    return {name for name, finding in findings.items() if finding.status != "ok"}


def test_a_healthy_machine_gets_no_warning(tmp_path):
    findings = examine(machine(tmp_path, [(4, 64)] * 2, sockets=2))
    assert not complaints(findings) and findings["Sub-NUMA"].value == "off"
    assert findings["Node 1"].value == "4 cores, 64.00 GB free, reads 100 GB/s"


def test_each_fault_gets_a_warning_with_its_fix(tmp_path, monkeypatch):
    tree = machine(tmp_path, [(4, 64), (4, 1), (4, None), (4, 64), (4, 64), (4, 64)], sockets=2)
    tree.cgroup(1, cpus=2, memory=8 * GB)
    tree.write("sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]")
    tree.append("proc/meminfo", "SwapTotal: 8000000 kB\nSwapFree: 10 kB\nHugePages_Free:  10000")
    monkeypatch.setattr(host, "bind", lambda *_: errno.EPERM)
    findings = examine(tree, {4: 50 * GB})
    assert complaints(findings) == {
        *("Node 1", "Node 2", "Node 4", "Huge pages", "Reserved pages"),
        *("Swap", "CPU quota", "Memory limit"),
    }
    assert findings["Sub-NUMA"].value.startswith("on: 6 nodes on 2 socket")
    assert findings["Reserved pages"].value.startswith("20.97 GB")


def test_bandwidth_is_not_measured_in_memory_that_is_not_there(tmp_path):
    hardware = machine(tmp_path, [(4, 64), (4, 1)]).hardware()
    assert measure_bandwidth(hardware, [Pool(1, (4, 5, 6, 7))]) is None


def test_the_fit_is_the_one_that_serving_gets(tiny_pack, tmp_path):
    """Memory is short, so the MTP layer's part of the cache shortens the context."""
    pack = tiny_pack("glm4_moe", mtp=True, max_position_embeddings=2**20)
    hardware = machine(tmp_path, [(1, 1)]).hardware()
    short = Platform(lambda _: hardware)
    with opened(pack, short) as model, opened(pack, short, speculate="off") as plain:
        assert model.context < plain.context
    (fit,) = (finding for finding in doctor.examine_pack(pack, hardware) if finding.name == "Fit")
    assert fit.value == f"on the CPU, with a context of {model.context:,} tokens and the MTP layer"


def test_amx_without_permission_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "cpu_has", lambda *_: True)
    monkeypatch.setattr(host, "amx", SimpleNamespace(missing=lambda: "permission"))
    cpu, _, amx = host.cpu(machine(tmp_path, [(2, 8)], smt=2).hardware(), tmp_path)
    assert cpu.value == "Test CPU: 2 physical cores allowed, of 4 logical CPUs"
    assert (amx.value, amx.status) == ("not permitted", "warning") and "5.16" in amx.fix


def test_the_doctors_json_is_a_hardware_file(command, tiny_pack, hardware):
    pack = tiny_pack("glm4_moe")
    report = json.loads(command("doctor", pack, "--json"))
    assert report["ok"] and report["checks"][-1]["name"] == "Self-check"
    planned = json.loads(command("plan", pack, "--json", *hardware(report)))
    assert planned["memory"]["host"]["free"] == int(report["hardware"]["available_gb"] * 10**9)
    assert planned["estimated_decode_tok_s"] > 0


def test_the_doctor_finds_one_flipped_byte(command, tiny_pack, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "measure_bandwidth", lambda *_: 1e10)
    file = (
        shutil.copytree(tiny_pack("glm4_moe"), tmp_path / "pack")
        / "layer-002.experts-1.safetensors"
    )
    file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    table = command("doctor", file.parent, status=1)
    assert re.search(f"error +Pack .*{file.name}.*\n +Fix: Copy or convert", table)
