"""Finding GPUs, and the doctor's view of them, with stand-ins for torch and NVML."""

import sys
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest

from ktruntime.cli.doctor.gpus import examine_gpus
from ktruntime.hardware.gpus import UnusableGpuError, find_gpus
from sysfs import GB, machine


def nvml(free):
    """Knows the free MiB of some UUIDs. Its functions have the names of the real ones."""

    def handle(uuid):
        if uuid not in free:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    library = mock.Mock(dir(pynvml))
    library.NVMLError, library.nvmlDeviceGetHandleByUUID = pynvml.NVMLError, handle
    library.nvmlDeviceGetMemoryInfo = lambda uuid: pynvml.c_nvmlMemory_t(free=free[uuid] << 20)
    return library


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    """Two GPUs. Returns the list of those that were asked for their free memory."""

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(driver="580.65.06", cuda="13.0", works=True, major=8):
        tree, asked = machine(tmp_path, [(2, 8)]), []
        tree.write("dev/nvidia3", "")
        tree.write(
            "proc/driver/nvidia/version",
            f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Sun Jul 27 2025"
            "\nGCC version:  gcc version 12.3.0",
        )
        gpu = SimpleNamespace(name="RTX 4090", major=major, total_memory=25 * GB, uuid="0")
        gpu.memory_clock_rate, gpu.memory_bus_width = 10_501_000, 384
        api = SimpleNamespace(
            is_available=lambda: works,
            device_count=lambda: 2,
            get_device_properties=lambda _: gpu,
            empty_cache=lambda: asked.append("cache emptied"),
            mem_get_info=lambda index: asked.append(index) or (20 * GB, 25 * GB),
        )
        torch = SimpleNamespace(cuda=api, version=SimpleNamespace(cuda=cuda))
        torch.__version__ = "2.13.0" if cuda else "2.13.0+cpu"
        monkeypatch.setitem(sys.modules, "torch", torch)
        monkeypatch.setitem(sys.modules, "pynvml", nvml({}))
        return asked

    return install


def test_only_the_gpu_in_use_is_touched(two_gpus, tmp_path):
    asked = two_gpus()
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
def test_a_gpu_that_cannot_be_used_stops_with_its_fix(
    two_gpus, tmp_path, monkeypatch, setup, advice
):
    two_gpus(**setup)
    with pytest.raises(UnusableGpuError, match="--device cpu") as refusal:
        find_gpus([0], tmp_path)
    assert advice in str(refusal.value)
    gpus, (finding, *_) = examine_gpus(tmp_path)
    assert not gpus and finding.status == "error" and advice in finding.value + finding.fix
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_gpus([0], tmp_path) == ()


def test_a_container_without_the_hosts_gpu_runs_and_is_warned(two_gpus, tmp_path):
    two_gpus(works=False)
    (tmp_path / "dev/nvidia3").unlink()
    (device := tmp_path / "sys/bus/pci/devices/0000:3b:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    gpus, (finding, driver, _) = examine_gpus(tmp_path)
    assert not gpus and finding.status == "warning" and "--gpus all" in finding.fix
    assert driver.value.startswith("580.65.06")


def test_triton_without_a_compiler_matters_only_with_a_gpu(two_gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert examine_gpus(tmp_path)[1][-1].status == "ok"
    two_gpus()
    assert examine_gpus(tmp_path)[1][-1].status == "warning"


def test_idle_gpus_are_asked_through_nvml_by_uuid(tmp_path, monkeypatch, caplog):
    """CUDA sees three of four GPUs, in another order. Its stand-in cannot be asked for memory."""
    tree = machine(tmp_path, [(1, 8)])
    tree.write("dev/nvidia0", "")
    tree.write("sys/bus/pci/devices/0000:c1:00.0/numa_node", 1)
    tree.write("sys/bus/pci/devices/0000:01:00.0/numa_node", -1)
    common = {"name": "A", "total_memory": 24 << 30, "pci_domain_id": 0, "pci_device_id": 0}
    seen = [
        SimpleNamespace(uuid=uuid, pci_bus_id=bus, major=major, **common)
        for uuid, bus, major in [("c", 0xC1, 9), ("a", 0x01, 8), ("d", 0x02, 7)]
    ]
    api = SimpleNamespace(
        is_available=lambda: True, device_count=lambda: 3, get_device_properties=seen.__getitem__
    )
    api.empty_cache = lambda: None
    torch = SimpleNamespace(cuda=api, version=SimpleNamespace(cuda="13.0"))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    # The real library has no such GPUs, or no driver.
    assert [gpu.free >> 20 for gpu in find_gpus((), tmp_path)] == [24064, 24064, 0]
    assert "NVML did not answer" in caplog.text
    library = nvml({"GPU-a": 2512, "GPU-b": 1, "GPU-c": 20512, "GPU-d": 9000})
    monkeypatch.setitem(sys.modules, "pynvml", library)
    found = [(gpu.free >> 20, gpu.node) for gpu in find_gpus((), tmp_path)]
    assert found == [(20000, 1), (2000, None), (0, None)]
    assert library.nvmlInit.call_count == library.nvmlShutdown.call_count
