"""Puts a pack on this machine, as planned."""

import logging

from ktformats.dequantize import PackWeights
from ktformats.pack import Pack
from ktformats.parts import part_name
from ktkernels.pool import Pool
from ktruntime.doctor.residency import log_residency
from ktruntime.model.cpu.backend import CpuBackend
from ktruntime.model.cpu.reader import PackReader
from ktruntime.model.reference import ReferenceBackend
from ktruntime.model.runner import Capacity, Model
from ktruntime.model.self_check import checked_kernels
from ktruntime.options import ModelOptions
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.members import this_member
from ktruntime.planning.ranks import plan_ranks
from ktruntime.planning.report import decisions, node_bytes

log = logging.getLogger(__name__)


def load_model(pack: Pack, options: ModelOptions) -> Model:
    (plan,) = plan_ranks(Footprint.of_pack(pack), [this_member(options)])
    capacity = Capacity(plan.context, plan.pages, options.chunk_size)
    mtp = pack.parts[part_name("mtp", 0)] if plan.footprint.drafts else None
    shape = pack.architecture, pack.parts, capacity, options.deferred_experts, mtp
    if options.backend == "reference":
        return Model(_reference(pack), *shape)

    for label, text in decisions(plan):
        log.info("%s: %s", label, text)
    kernels = checked_kernels(pack, plan.teams, options.kv_bits)
    log.info("Kernels: %s, which passed their self-check.", kernels.name)
    # A small pack may stay in the file cache, which makes the next start quick. Otherwise the
    # cache would fill a node, and push the weights to another.
    weights = plan.host.dense + plan.host.experts
    keep_cached = len(plan.hardware.free) == 1 and weights < plan.host.free / 4
    reader, pool = PackReader(pack, check=True, keep_cached=keep_cached), Pool(plan.teams, kernels)
    model: Model
    try:
        if card := plan.card:
            from ktruntime.model.gpu import load_hybrid

            model = load_hybrid(
                pack, options, capacity, pool, reader, card.device, card.experts, mtp
            )
        else:
            model = Model(CpuBackend(reader, pool, capacity, options.kv_bits), *shape)
    except BaseException:
        pool.close()
        raise
    log_residency(node_bytes(plan, weights))
    return model


def _reference(pack: Pack) -> ReferenceBackend:
    log.warning("The reference back end computes in float32, and is very slow.")
    for name in pack.manifest.files:
        pack.check_file(name)
    return ReferenceBackend(PackWeights(pack))
