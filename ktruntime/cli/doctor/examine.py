"""Runs the checks of the machine, and checks a pack on it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from ktformats.pack.layout import dense_file
from ktformats.pack.reader import Pack
from ktkernels.isa import choose_kernels
from ktkernels.threads.topology import deal_threads
from ktruntime.cli.doctor import host
from ktruntime.cli.doctor.finding import Finding, judged
from ktruntime.cli.doctor.gpus import examine_gpus
from ktruntime.common.console import USER_ERRORS, explain
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import ROOT, Hardware, gigabytes, read_hardware
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.planner import plan_hosts
from ktruntime.planning.speed import measure_bandwidth

READERS = 8


def examine(folder: Path | None) -> tuple[Hardware, list[Finding]]:
    gpus, gpu_findings = examine_gpus(ROOT)
    hardware = read_hardware(gpus)
    findings = list(host.cpu(hardware, ROOT))
    if all(finding.status != "error" for finding in findings):  # measuring needs kernels
        hardware = replace(hardware, bandwidth=dict(_node_bandwidths(hardware)))
        findings += host.nodes(hardware, ROOT)
    findings += [*host.memory(hardware, ROOT), *host.container(hardware, ROOT), *gpu_findings]
    if folder:
        findings += examine_pack(folder, hardware)
    return hardware, findings


def _node_bandwidths(hardware: Hardware) -> Iterator[tuple[int, float]]:
    topology = hardware.topology
    for node in topology.nodes:
        (pool,) = deal_threads(replace(topology, nodes=(node,)))
        bound = replace(pool, node=node.id if len(topology.nodes) > 1 else None)
        if rate := measure_bandwidth(hardware, [bound]):
            yield node.id, rate


def examine_pack(folder: Path, hardware: Hardware) -> Iterator[Finding]:
    """Stops at the first thing that would stop `serve`."""
    from ktruntime.backends.cpu.self_check import checked_kernels

    name, options = "Pack", ModelOptions()
    try:
        pack = Pack(folder)
        size = _check_files(pack)
        yield Finding(name, f"{len(pack.manifest.files)} files, {gigabytes(size)}, all intact")

        name = "Fit"
        plan = plan_hosts(Footprint.of_pack(pack), [hardware], options)[0]
        device = plan.gpu.device if plan.gpu else "the CPU"
        mtp = " and the MTP layer" if plan.footprint.drafts else ""
        value = f"on {device}, with a context of {plan.context:,} tokens{mtp}"
        value += f", but {gigabytes(plan.mapped.size)} stays on disk" if plan.mapped else ""
        yield judged(name, value, bool(plan.mapped), "`ktruntime plan` says what would fit in RAM.")

        name = "Self-check"
        best = choose_kernels().name
        passed = checked_kernels(pack, plan.pools, options.kv_bits).name
        value = f"the {passed} kernels match the reference"
        fix = f"The faster {best} kernels do not. Test this machine's memory, and report this."
        yield judged(name, value, passed != best, fix)
    except USER_ERRORS as error:
        problem, _, fix = explain(error).rpartition(". ")
        yield Finding(name, problem or fix, "error", fix if problem else None)


def _check_files(pack: Pack) -> int:
    files = pack.manifest.files
    total = sum(record.size for record in files.values())
    for part in pack.parts:
        pack.entries(part, dense_file(part))  # reads the headers of all its files
    executor = ThreadPoolExecutor(READERS)
    try:
        with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            for record, _ in zip(files.values(), executor.map(pack.check_file, files)):
                bar.update(record.size)
    finally:
        executor.shutdown(cancel_futures=True)
    return total
