"""Plans as text and as JSON."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import reduce
from operator import add
from typing import Any

from ktformats.blocks.state import PAGE
from ktformats.families import FAMILIES
from ktformats.pack.manifest import MANIFEST
from ktformats.pack.reader import CONFIG
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import GB, gigabytes
from ktruntime.planning.depth import at_context
from ktruntime.planning.footprint import Footprint, file_patterns
from ktruntime.planning.mapping import disk_rate, disk_seconds
from ktruntime.planning.numa import bytes_by_node, pools_by_node
from ktruntime.planning.plan import Budget, GpuPlan, Plan, by_stage
from ktruntime.planning.rates import Hosts, assumptions
from ktruntime.planning.speed import reads_per_token, tokens_per_second

Lines = list[tuple[str, str]]
MAPPED = "Mapped"


def decisions(plan: Plan) -> Lines:
    """The lines that describe one rank."""
    lines = [("Threads", _threads(plan)), ("Host", _usage([plan.host]))]
    for node, size in bytes_by_node(plan.pools, plan.host.total).items():
        free = gigabytes(plan.hardware.free[node])
        lines.append((f"Node {node}", f"{gigabytes(size)} of {free} free"))
    if gpu := plan.gpu:
        lines.append((gpu.device, f"{gpu.info.name}, {_usage([gpu.budget])}"))
        lines.append(("GPU experts", f"{gpu.experts:,} of {plan.footprint.expert_count:,}"))
        lines.append(("GPU buffers", _buffers(gpu)))
    lines += _mapped([plan])
    holds = [("Layers", _layers(plan))] if plan.partition.stages > 1 else []
    return [*holds, *lines, _context(plan), *_state(plan), *(("Note", note) for note in plan.notes)]


def render(plans: list[Plan], hosts: Hosts, options: ModelOptions) -> str:
    reads = reads_per_token(plans)
    sources = f"dense {gigabytes(reads.dense)}, CPU experts {gigabytes(reads.cpu_experts)}"
    if reads.cpu_mlps:
        sources += f", CPU MLPs {gigabytes(reads.cpu_mlps)}"
    if any(plan.gpu for plan in plans):
        sources += f", GPU experts {gigabytes(reads.gpu_experts)}"
    lines = [("Model", _title(plans)), *(_stages(plans) if plans[1:] else decisions(plans[0]))]
    lines.append(("Per token", f"{gigabytes(sum(reads))} read ({sources})"))
    lines.append(("Estimate", _estimate(plans, _bandwidths(hosts))))
    lines += _at_context(plans, hosts, options)
    if lighter := _bytes_with_int4_dense(plans):
        advice = (
            f"Dense layers are {reads.dense / sum(reads):.0%} of those bytes. Converted with "
            f"--dense int4, a token reads {gigabytes(lighter)}: up to "
            f"{sum(reads) / lighter - 1:.0%} faster, and less accurate."
        )
        lines.append(("Note", advice))
    return "\n".join(f"{label:<12} {text}" for label, text in lines)


def as_json(plans: list[Plan], hosts: Hosts, options: ModelOptions) -> dict[str, Any]:
    """Sizes are in bytes. Outside `ranks`, threads and memory are those of the first host."""
    leader, reads = plans[0], reads_per_token(plans)
    deep = at_context(plans, hosts, options)
    firsts = [stage[0] for stage in by_stage(plans)]
    return _resources([plan for plan in plans if plan.host_id == leader.host_id]) | {
        "gpu_experts": sum(plan.gpu.experts for plan in firsts if plan.gpu),
        "cpu_mlps": sum(plan.gpu.cpu_mlps for plan in firsts if plan.gpu),
        "mapped_experts": sum(map(_mapped_count, by_stage(plans))),
        "mapped_bytes": sum(plan.mapped.size for plan in plans if plan.mapped),
        "mapped_bytes_per_token": sum(plan.mapped.per_token for plan in plans if plan.mapped),
        "estimated_disk_s_per_token": disk_seconds(plans),
        "gpu_prefill_tokens": min(plan.gpu.step_tokens if plan.gpu else 0 for plan in plans),
        "context": leader.context,
        "kv_tokens": leader.pages * PAGE,
        "kv_host_tokens": leader.host_pages * PAGE,
        "state_slots": leader.slots,
        "bytes_per_token": reads._asdict() | {"total": sum(reads)},
        "bytes_per_token_with_dense_int4": _bytes_with_int4_dense(plans),
        "estimated_decode_tok_s": tokens_per_second(plans, _bandwidths(hosts)),
        "estimated_first_token_s": deep and deep.first_token,
        "estimated_decode_tok_s_at_context": deep and deep.decode_rate,
        "assumed_rates": assumptions(plans, hosts) if deep else [],
        "notes": _notes(plans),
        "tensor_parallel_size": leader.partition.size,
        "pipeline_parallel_size": leader.partition.stages,
        "stages": [
            {
                "layers": [part.index for part in plan.footprint.layers],
                "gpu_experts": plan.gpu.experts if plan.gpu else 0,
                "files": _stage_files(plan.footprint),
            }
            for plan in firsts
        ],
        "ranks": [{"stage": plan.partition.stage} | _resources([plan]) for plan in plans],
    }


def _stage_files(held: Footprint) -> list[str] | None:
    """Given what the stage's first rank holds. None if only a config is known."""
    if not held.files:
        return None
    prefixes = tuple(f"{part.name}." for part in held.parts)
    weights = [name for name in held.files if name.startswith(prefixes)]
    small = [name for name in held.files if not name.endswith(".safetensors")]
    return [MANIFEST, *([CONFIG] if held.partition.stage else small), *weights]


def _resources(plans: list[Plan]) -> dict[str, Any]:
    """Summed over ranks of one host."""
    pools = [pool for plan in plans for pool in plan.pools]
    budgets = {"host": reduce(add, (plan.host for plan in plans))}
    budgets |= {plan.gpu.device: plan.gpu.budget for plan in plans if plan.gpu}
    loads = [bytes_by_node(plan.pools, plan.host.total) for plan in plans]
    return {
        "device": plans[0].gpu.device if plans[0].gpu else "cpu",
        "threads": sum(len(pool.cpus) for pool in pools),
        "pools": [{"node": pool.node, "threads": len(pool.cpus)} for pool in pools],
        "memory": {name: asdict(each) | {"total": each.total} for name, each in budgets.items()},
        "nodes": [
            {
                "id": node,
                "total": sum(load.get(node, 0) for load in loads),
                "free": sum(plan.hardware.free[node] for plan in plans),
            }
            for node in pools_by_node(pools)
        ],
    }


def _title(plans: list[Plan]) -> str:
    model, drafts = plans[0].footprint.model, plans[0].footprint.drafts
    experts, dense = (
        "/".join(sorted({name for plan in plans for name in plan.footprint.formats(kind)}))
        for kind in ("expert", "dense")
    )
    shape = f"{len(model.layers) + drafts} layers of {model.router.experts} experts"
    return f"{FAMILIES[model.family].title}: {shape}, {experts} experts, {dense} dense layers"


def _stages(plans: list[Plan]) -> Lines:
    size, stages = plans[0].partition.size, plans[0].partition.stages
    lines = [("Ranks", f"--tensor-parallel-size {size} --pipeline-parallel-size {stages}")]
    for stage in by_stage(plans):
        held, gpus = stage[0].footprint, [plan.gpu for plan in stage if plan.gpu]
        if stages > 1:
            lines.append((f"Stage {held.partition.stage}", f"layers {_layers(stage[0])}"))
            small = "and every file that is not *.safetensors"
            small = f"{MANIFEST} {CONFIG}" if held.partition.stage else small
            lines.append(("Files", f"{file_patterns(held.parts)} {small}"))
        lines.append(("Host", _usage(plan.host for plan in stage)))
        if gpus:
            lines.append(("GPUs", _usage(gpu.budget for gpu in gpus)))
            lines.append(("GPU experts", f"{gpus[0].experts:,} of {held.expert_count:,}"))
            lines.append(("GPU buffers", _buffers(gpus[0])))
        lines += [*_mapped(stage), *map(_rank, stage)]
    return [
        *lines,
        _context(plans[0]),
        *_state(plans[0]),
        *(("Note", note) for note in _notes(plans)),
    ]


def _mapped_count(stage: list[Plan]) -> int:
    return max(plan.mapped.count if plan.mapped else 0 for plan in stage)


def _mapped(plans: list[Plan]) -> Lines:
    """Of a stage, or of one of its ranks."""
    if not (own := [plan.mapped for plan in plans if plan.mapped]):
        return []
    held, rate = plans[0].footprint, disk_rate(plans[0])
    size, cache, read = map(sum, zip(*((each.size, each.cache, each.per_token) for each in own)))
    which = "the least used in calibration"
    if not held.routing:
        which = "evenly over the layers, for want of routing counts"
    origin = "" if plans[0].hardware.disk else "an assumed "
    others = " Other ranks add their own." if len(plans) < held.partition.size else ""
    text = (
        f"RAM is short, so {_mapped_count(plans):,} of {held.expert_count:,} experts "
        f"({gigabytes(size)}) stay on disk: {which}. A token is expected to read "
        f"{gigabytes(read)} of them, {read / sum(reads_per_token(plans)):.1%} of its reads. "
        f"With {gigabytes(cache)} left for the file cache and {origin}{rate / GB:g} GB/s from the "
        f"disk, that adds {1000 * disk_seconds(plans):,.1f} ms to each token, and up to "
        f"{size / rate:,.1f} s to each step of a prompt.{others}"
    )
    return [(MAPPED, text)]


def _rank(plan: Plan) -> tuple[str, str]:
    text = f"host {gigabytes(plan.host.total)}; threads {_threads(plan)}"
    if gpu := plan.gpu:
        text = f"{gpu.device} ({gpu.info.name}) {gigabytes(gpu.budget.total)}; {text}"
    return f"Rank {plan.partition.stage * plan.partition.size + plan.partition.rank}", text


def _layers(plan: Plan) -> str:
    layers = plan.partition.layers or range(len(plan.footprint.model.layers))
    ends = ", embedding, head and MTP" if plan.footprint.drafts else ", embedding and head"
    return f"{layers[0]} to {layers[-1]}{'' if plan.partition.stage else ends}"


def _threads(plan: Plan) -> str:
    pools = plan.pools
    sizes = [f"{len(t.cpus)}" + ("" if t.node is None else f" on node {t.node}") for t in pools]
    total = sum(len(pool.cpus) for pool in pools)
    return f"{total}, in pools of {', '.join(sizes)}" if len(pools) > 1 else sizes[0]


def _usage(budgets: Iterable[Budget]) -> str:
    budget = reduce(add, budgets)
    return f"{gigabytes(budget.total)} of {gigabytes(budget.free)} free ({budget})"


def _buffers(gpu: GpuPlan) -> str:
    step = f"a streamed step of {gpu.step_tokens:,} tokens" if gpu.step_tokens else "a step"
    sizes = zip((step, "ring", "graphs", "libraries", "reserve"), gpu.buffers, strict=True)
    return ", ".join(f"{name} {gigabytes(size)}" for name, size in sizes if size)


def _context(plan: Plan) -> tuple[str, str]:
    longest = plan.footprint.model.context
    short = f" of the model's {longest:,}" if plan.context < longest else ""
    held = f"the KV cache holds {plan.pages * PAGE:,}"
    evicted = f", and RAM {plan.host_pages * PAGE:,} that it evicts" if plan.host_pages else ""
    return "Context", f"{plan.context:,} tokens{short}; {held}{evicted}"


def _state(plan: Plan) -> Lines:
    if not (kind := plan.footprint.slot_kind):
        return []
    what = "linear attention's state" if kind.recurrent else "a page of the windows"
    return [("State", f"{plan.slots:,} slots, each for {what}; --state-memory changes that")]


def _notes(plans: list[Plan]) -> list[str]:
    """Each once, and with its stage unless it holds for all."""
    stages = [dict.fromkeys(n for plan in stage for n in plan.notes) for stage in by_stage(plans)]
    common = [note for note in stages[0] if all(note in notes for notes in stages)]
    own = ((i, note) for i, notes in enumerate(stages) for note in notes if note not in common)
    return common + [f"Stage {index}: {note}" for index, note in own]


def _bandwidths(hosts: Hosts) -> list[float | None]:
    return [host.bandwidth if host else None for host in hosts]


def _at_context(plans: list[Plan], hosts: Hosts, options: ModelOptions) -> Lines:
    if not (deep := at_context(plans, hosts, options)):
        return []
    seconds, assumed = deep.first_token, assumptions(plans, hosts)
    wait = f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.1f} minutes"
    text = (
        f"an estimated {wait} to the first token after a prompt of {plans[0].context:,}, "
        f"and then {deep.decode_rate:,.1f} tokens/s."
    )
    return [("At context", text), *([("Assumed", "; ".join(assumed))] if assumed else [])]


def _estimate(plans: list[Plan], bandwidths: list[float | None]) -> str:
    if not (speed := tokens_per_second(plans, bandwidths)):
        return "none, since the memory bandwidth is not known"
    rates = " and ".join(dict.fromkeys(f"{rate / GB:,.0f}" for rate in bandwidths if rate))
    in_turn = " The stages take turns." if len(bandwidths) > 1 else ""
    uncounted = " Traffic between ranks is not counted." if len(plans) > 1 else ""
    cost = ""
    if reads_per_token(plans).cpu_mlps:
        unmoved = [replace(p, gpu=p.gpu and replace(p.gpu, cpu_mlps=0)) for p in plans]
        cost = (
            f" With all MLPs on the GPU it would be {tokens_per_second(unmoved, bandwidths):,.1f}."
        )
    if any(plan.mapped for plan in plans):
        loaded = [replace(plan, mapped=None) for plan in plans]
        cost += (
            " That includes the disk; with all experts in RAM it would be "
            f"{tokens_per_second(loaded, bandwidths):,.1f}."
        )
    return (
        f"up to {speed:,.1f} tokens/s for one short sequence, if only memory bandwidth "
        f"({rates} GB/s on the host) limits it.{cost}{in_turn}{uncounted} "
        "This is not a measurement."
    )


def _bytes_with_int4_dense(plans: list[Plan]) -> int | None:
    """What a token would read then, if that is less and the CPU reads it."""
    if any(plan.gpu for plan in plans):
        return None
    saved = sum(p.footprint.dense - p.footprint.recoded(dense="int4").dense for p in plans)
    return sum(reads_per_token(plans)) - saved if saved > 0 else None
