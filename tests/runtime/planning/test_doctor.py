"""The doctor's checks on written trees, with a stand-in for torch's view of the cards."""

import errno
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ktkernels.threads.topology import Pool
from ktruntime.cli.doctor import examine as doctor
from ktruntime.cli.doctor import host
from ktruntime.cli.doctor.gpus import examine_gpus
from ktruntime.hardware.gpus import UnusableCardError, find_gpus
from ktruntime.planning import members
from ktruntime.planning.speed import measure_bandwidth
from stepping import opened
from sysfs import GB, machine


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "KTKERNELS_ISA"):
        monkeypatch.delenv(name, raising=False)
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


def test_the_fit_is_the_one_that_serving_gets(tiny_pack, tmp_path, monkeypatch):
    """Memory is short, so the MTP layer's share of the cache shortens the context."""
    pack = tiny_pack("glm4_moe", mtp=True, max_position_embeddings=2**20)
    hardware = machine(tmp_path, [(1, 1)]).hardware()
    monkeypatch.setattr(doctor, "read_hardware", lambda _: hardware)
    monkeypatch.setattr(members, "read_hardware", lambda _: hardware)
    with opened(pack) as model, opened(pack, speculate="off") as plain:
        assert model.context < plain.context
    (fit,) = (finding for finding in doctor.examine(pack)[1] if finding.name == "Fit")
    assert fit.value == f"on the CPU, with a context of {model.context:,} tokens and the MTP layer"


def test_amx_without_permission_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "cpu_has", lambda *_: True)
    monkeypatch.setattr(host, "amx", SimpleNamespace(missing=lambda: "permission"))
    cpu, _, amx = host.cpu(machine(tmp_path, [(2, 8)], smt=2).hardware(), tmp_path)
    assert cpu.value == "Test CPU: 2 physical cores allowed, of 4 logical CPUs"
    assert (amx.value, amx.status) == ("not permitted", "warning") and "5.16" in amx.fix


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Two cards. Returns the list of those that were asked for their free memory."""

    def install(driver="580.65.06", cuda="13.0", works=True, major=8):
        tree, asked = machine(tmp_path, [(2, 8)]), []
        tree.write("dev/nvidia3", "")
        tree.write(
            "proc/driver/nvidia/version",
            f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Sun Jul 27 2025"
            "\nGCC version:  gcc version 12.3.0",
        )
        card = SimpleNamespace(name="RTX 4090", major=major, total_memory=25 * GB, uuid="0")
        card.memory_clock_rate, card.memory_bus_width = 10_501_000, 384
        api = SimpleNamespace(
            is_available=lambda: works,
            device_count=lambda: 2,
            get_device_properties=lambda _: card,
            empty_cache=lambda: asked.append("cache emptied"),
            mem_get_info=lambda index: asked.append(index) or (20 * GB, 25 * GB),
        )
        torch = SimpleNamespace(cuda=api, version=SimpleNamespace(cuda=cuda))
        torch.__version__ = "2.13.0" if cuda else "2.13.0+cpu"
        monkeypatch.setitem(sys.modules, "torch", torch)
        return asked

    return install


def test_only_the_card_in_use_is_touched(cards, tmp_path):
    asked = cards()
    gpus = find_gpus([1], tmp_path)
    assert asked == ["cache emptied", 1] and gpus[1].free == 20 * GB
    assert gpus[1].bandwidth == pytest.approx(1008 * GB, rel=0.001)


@pytest.mark.parametrize(
    "setup, advice",
    [
        ({"cuda": None}, "pip install --force-reinstall 'torch==2.13.0'"),
        ({"cuda": None, "driver": "550.54.14"}, "pip install --force-reinstall 'torch==2.9.*'"),
        ({"works": False, "driver": "550.54.14"}, "needs the NVIDIA driver 580, not 550.54.14"),
        ({"works": False, "driver": "470.82"}, "Install version 580"),
        ({"works": False}, "nvidia-smi"),
        ({"major": 7}, "older than Ampere"),
    ],
)
def test_a_card_that_cannot_be_used_stops_with_its_fix(cards, tmp_path, monkeypatch, setup, advice):
    cards(**setup)
    with pytest.raises(UnusableCardError, match="--device cpu") as refusal:
        find_gpus([0], tmp_path)
    assert advice in str(refusal.value)
    gpus, (finding, *_) = examine_gpus(tmp_path)
    assert not gpus and finding.status == "error" and advice in finding.value + finding.fix
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_gpus([0], tmp_path) == ()


def test_a_container_without_the_hosts_card_runs_and_is_warned(cards, tmp_path):
    cards(works=False)
    (tmp_path / "dev/nvidia3").unlink()
    (device := tmp_path / "sys/bus/pci/devices/0000:3b:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    gpus, (finding, driver, _) = examine_gpus(tmp_path)
    assert not gpus and finding.status == "warning" and "--gpus all" in finding.fix
    assert driver.value.startswith("580.65.06")


def test_triton_without_a_compiler_matters_only_with_a_card(cards, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert examine_gpus(tmp_path)[1][-1].status == "ok"
    cards()
    assert examine_gpus(tmp_path)[1][-1].status == "warning"
