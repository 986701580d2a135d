"""Puts a pack on this machine."""

import logging

from ktformats.dequantize import PackWeights
from ktformats.errors import KtError
from ktformats.pack import Pack
from ktkernels.pool import Pool
from ktkernels.topology import Team, available_memory, deal_threads, read_topology
from ktruntime.model.backend import Backend
from ktruntime.model.capacity import choose_capacity, served_bytes
from ktruntime.model.cpu.backend import CpuBackend
from ktruntime.model.cpu.reader import PackReader
from ktruntime.model.reference import ReferenceBackend
from ktruntime.model.runner import Model
from ktruntime.options import ModelOptions

log = logging.getLogger(__name__)


def load_model(pack: Pack, options: ModelOptions) -> Model:
    available = available_memory()
    teams = deal_threads(read_topology(), options.threads, options.pools, options.oversubscribe)
    capacity = choose_capacity(pack, options, available, len(teams))
    ops: Backend
    if options.backend == "reference":
        ops = _reference(pack, options)
    else:
        pool = Pool(teams)
        log.info("Kernels: %s. %s.", pool.kernels.name, describe_teams(teams))
        # A small pack may stay in the file cache, which makes the next start quick. Otherwise the
        # cache would fill a node, and push the weights to another.
        keep_cached = teams[0].node is None and served_bytes(pack) < available / 4
        reader = PackReader(pack, check=True, keep_cached=keep_cached)
        ops = CpuBackend(reader, pool, capacity, options.kv_bits)
    try:
        return Model(ops, pack.architecture, pack.parts, capacity)
    except BaseException:
        ops.close()
        raise


def describe_teams(teams: list[Team]) -> str:
    total = sum(len(team.cpus) for team in teams)
    where = [f"{len(t.cpus)}" + ("" if t.node is None else f" on node {t.node}") for t in teams]
    return f"Threads: {total}" + (f", in pools of {', '.join(where)}" if len(teams) > 1 else "")


def _reference(pack: Pack, options: ModelOptions) -> Backend:
    if options.threads or options.pools or options.kv_bits != 16:
        raise KtError("The reference back end takes no --threads, --pools or --kv-bits.")
    log.warning("The reference back end computes in float32, and is very slow.")
    for name in pack.manifest.files:
        pack.check_file(name)
    return ReferenceBackend(PackWeights(pack))
