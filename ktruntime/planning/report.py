"""A plan as text and as JSON."""

from dataclasses import asdict, replace
from typing import Any

from ktformats.families import FAMILIES
from ktruntime.planning.hardware import GB, gigabytes
from ktruntime.planning.nodes import teams_by_node
from ktruntime.planning.plan import Budget, Plan
from ktruntime.planning.speed import Reads, reads_per_token, tokens_per_second
from ktruntime.step import PAGE

Lines = list[tuple[str, str]]


def node_bytes(plan: Plan, size: int) -> dict[int, int]:
    """How `size` bytes are divided over the nodes that memory is bound to."""
    return {
        node: size * count // len(plan.teams) for node, count in teams_by_node(plan.teams).items()
    }


def decisions(plan: Plan) -> Lines:
    """What `serve` logs."""
    teams, model, card = plan.teams, plan.footprint.model, plan.card
    pools = [f"{len(t.cpus)}" + ("" if t.node is None else f" on node {t.node}") for t in teams]
    threads = f"{sum(len(team.cpus) for team in teams)}, in pools of {', '.join(pools)}"
    lines = [("Threads", threads if len(teams) > 1 else pools[0]), ("Host", _usage(plan.host))]
    for node, size in node_bytes(plan, plan.host.total).items():
        free = gigabytes(plan.hardware.free[node])
        lines.append((f"Node {node}", f"{gigabytes(size)} of {free} free"))
    if card:
        lines.append((card.device, f"{card.gpu.name}, {_usage(card.budget)}"))
        lines.append(("GPU experts", f"{card.experts:,} of {plan.footprint.expert_count:,}"))
    short = f" of the model's {model.context:,}" if plan.context < model.context else ""
    cached = f"the KV cache holds {plan.pages * PAGE:,}"
    lines.append(("Context", f"{plan.context:,} tokens{short}; {cached}"))
    return lines + [("Note", note) for note in plan.notes]


def _usage(budget: Budget) -> str:
    return f"{gigabytes(budget.total)} of {gigabytes(budget.free)} free ({budget})"


def _with_int4_dense(plan: Plan) -> Reads | None:
    reads, dense = reads_per_token(plan), plan.footprint.recoded(dense="int4").dense
    return replace(reads, dense=dense) if plan.card is None and dense < reads.dense else None


def render(plan: Plan, bandwidth: float | None) -> str:
    footprint, reads = plan.footprint, reads_per_token(plan)
    model = footprint.model
    experts, dense = ("/".join(footprint.formats(kind)) for kind in ("expert", "dense"))
    shape = f"{len(footprint.layers)} layers of {model.router.experts} experts"
    title = f"{FAMILIES[model.family].title}: {shape}, {experts} experts, {dense} dense layers"
    sources = f"dense {gigabytes(reads.dense)}, CPU experts {gigabytes(reads.cpu_experts)}"
    if plan.card:
        sources += f", GPU experts {gigabytes(reads.gpu_experts)}"
    estimate = "none, since the memory bandwidth is not known"
    if bandwidth and (speed := tokens_per_second(plan, reads, bandwidth)):
        estimate = (
            f"up to {speed:,.1f} tokens/s for one short sequence, if only memory bandwidth "
            f"({bandwidth / GB:,.0f} GB/s on the host) limits it. This is not a measurement."
        )
    lines = [("Model", title), *decisions(plan)]
    lines += [("Per token", f"{gigabytes(reads.total)} read ({sources})"), ("Estimate", estimate)]
    if lighter := _with_int4_dense(plan):
        advice = (
            f"Dense layers are {reads.dense / reads.total:.0%} of those bytes. Converted with "
            f"--dense int4, a token reads {gigabytes(lighter.total)}: up to "
            f"{reads.total / lighter.total - 1:.0%} faster, and less accurate."
        )
        lines.append(("Note", advice))
    return "\n".join(f"{label:<12} {text}" for label, text in lines)


def as_json(plan: Plan, bandwidth: float | None) -> dict[str, Any]:
    """Sizes are in bytes."""
    card, reads, lighter = plan.card, reads_per_token(plan), _with_int4_dense(plan)
    budgets = {"host": plan.host} | ({card.device: card.budget} if card else {})
    return {
        "device": card.device if card else "cpu",
        "threads": sum(len(team.cpus) for team in plan.teams),
        "pools": [{"node": team.node, "threads": len(team.cpus)} for team in plan.teams],
        "gpu_experts": card.experts if card else 0,
        "context": plan.context,
        "kv_tokens": plan.pages * PAGE,
        "memory": {name: asdict(each) | {"total": each.total} for name, each in budgets.items()},
        "nodes": [
            {"id": node, "total": size, "free": plan.hardware.free[node]}
            for node, size in node_bytes(plan, plan.host.total).items()
        ],
        "bytes_per_token": asdict(reads) | {"total": reads.total},
        "bytes_per_token_with_dense_int4": lighter.total if lighter else None,
        "estimated_decode_tok_s": tokens_per_second(plan, reads, bandwidth),
        "notes": plan.notes,
    }
