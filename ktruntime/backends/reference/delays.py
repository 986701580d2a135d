"""Earlier tokens' inputs, kept in slots."""

import torch
from torch import Tensor

from ktformats.blocks.ngrams import Delays
from ktformats.blocks.state import PAGE
from ktruntime.backends.reference.slots import listed_slots
from ktruntime.model.backend import Batch
from ktruntime.model.step import NOWHERE


class ReferenceDelays:
    def __init__(self, shape: Delays) -> None:
        self.reach = shape.count * shape.step
        self.lags = torch.arange(1, shape.count + 1) * shape.step
        self.slots: dict[int, Tensor] = {}  # the inputs from `reach` before a slot's position on

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        outputs, kept, reach = [], {}, self.reach
        for rows, (source, target, position, _, settled, *snapshots) in listed_slots(batch):
            start, tokens = int(batch.positions[rows.start]), rows.stop - rows.start
            earlier = self.slots[source] if start else x.new_zeros(reach, x.shape[1])
            own = torch.cat([earlier[: reach + start - position], x[rows]])
            outputs.append(own[torch.arange(len(own) - tokens, len(own))[:, None] - self.lags])
            if target != NOWHERE:
                for page in range(position // PAGE, settled // PAGE):
                    kept[snapshots[page]] = own[(page + 1) * PAGE - position :][:reach].clone()
                kept[target] = own[settled - position :].clone()
        self.slots |= kept
        return torch.cat(outputs)
