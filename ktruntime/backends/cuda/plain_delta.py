"""Gated DeltaNet in plain torch. No shape and no branch depends on data.

Positions and carries stay on the GPU: tokens that they rule out are masked, and what is not to be
kept goes to the spare slot.
"""

import torch
from torch import Tensor

from ktformats.blocks.state import CARRY_FIELDS, LONGEST_DRAFT, PAGE
from ktruntime.backends.cuda.operands import States
from ktruntime.backends.reference.recurrence import delta_inputs, delta_rule
from ktruntime.model.backend import Batch, DeltaWeights
from ktruntime.model.indices import counting, pieces

PIECE = PAGE - LONGEST_DRAFT  # so that with the drafts before it, it passes one page's end at most


def scan(states: States, x: Tensor, weights: DeltaWeights, batch: Batch) -> Tensor:
    """A graph knows no runs, so there each token is a piece."""
    parts = [rows for run in batch.runs for rows in pieces(run.row, run.row + run.tokens, PIECE)]
    return torch.cat(
        [_piece(states, x, weights, batch, rows) for rows in parts or pieces(0, len(x), 1)]
    )


def _piece(states: States, x: Tensor, weights: DeltaWeights, batch: Batch, rows: slice) -> Tensor:
    """Some tokens of one sequence. They go on from what the piece before has kept."""
    assert batch.slots is not None
    shape, spare, x = states.shape, len(states.matrices) - 1, x[rows].float()
    table, start = (each[rows][:1].long() for each in (batch.slots, batch.positions))
    source, target, position, first, settled = (batch.pages[table + i].long() for i in CARRY_FIELDS)
    history, before, keeps = shape.history, shape.taps - 1, target >= 0
    target = target.masked_fill(~keeps, spare)
    source = torch.where(first < start, target, source).clamp(min=0)
    position = torch.where(first < start, settled.minimum(start), position)

    places = start - history + counting(history + len(x), x)
    stale = places[:history] < (position - before).clamp(min=0)
    x = torch.cat([states.inputs[source, places[:history] % history], x])
    x[:history].masked_fill_(stale[:, None], 0)
    state = states.matrices[source].masked_fill(position == 0, 0)

    # Three at once: up to the page's end, without the drafts, and with all tokens.
    edge, end, own = (position // PAGE + 1) * PAGE, start + len(x) - history, places[before:]
    counted = (position <= own) & (own < torch.stack([edge, settled, end]))
    q, k, v, *gates = delta_inputs(x, shape, weights)
    gates = [gate * counted[:, None, :, None] for gate in gates]
    out, after = delta_rule(state, q, k, v, *gates)

    def keep(slot: Tensor, matrices: Tensor, positions: Tensor) -> None:
        states.matrices.index_copy_(0, slot, matrices)
        inputs = x[positions - places[:1]]
        states.inputs.flatten(0, 1).index_copy_(0, slot * history + positions % history, inputs)

    reached = edge.minimum(end)
    snapshot = batch.pages[table + (reached - 1) // PAGE].long()
    wanted = keeps & (snapshot >= 0) & (edge <= settled.minimum(end))
    keep(snapshot.masked_fill(~wanted, spare), after[:1], reached - before + counting(before, x))
    keep(target, after[1:2], places[-history:])
    return out[2, :, LONGEST_DRAFT:].transpose(0, 1).bfloat16()
