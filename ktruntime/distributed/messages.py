"""What ranks tell each other, as whole numbers or JSON. A pickle could run code."""

import json
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache
from itertools import islice
from typing import Any, get_args

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from ktformats.errors import KtError
from ktformats.partition import Partition
from ktruntime.model.communicator import Order
from ktruntime.model.step import Segment
from ktruntime.planning.footprint import Footprint
from ktruntime.planning.plan import Plan

METHODS = get_args(Order.__annotations__["method"])
# Every rank has the manifest, from which it can make its footprint again.
PLAN_FIELDS = {item.name: item.type for item in fields(Plan) if item.name != "footprint"}
_adapter = cache(TypeAdapter)


def encode_order(order: Order) -> Tensor:
    numbers = [METHODS.index(order.method), order.rows, len(order.segments)]
    for each in order.segments:
        numbers += each.start, each.logits, len(each.tokens), len(each.pages)
        numbers += *each.tokens, *each.pages
    return torch.from_numpy(np.array(numbers, np.int32))


def decode_order(data: Tensor) -> Order:
    numbers, segments = iter(data.tolist()), []
    method, rows, count = islice(numbers, 3)
    for _ in range(count):
        start, logits, *lengths = islice(numbers, 4)
        tokens, pages = (list(islice(numbers, length)) for length in lengths)
        segments.append(Segment(tokens, start, pages, logits))
    return Order(METHODS[method], rows, segments)


def encode_json(value: object) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value, default=str).encode()), dtype=torch.uint8)


def decode_json(data: Tensor) -> Any:
    return json.loads(data.numpy().tobytes())


def as_plain(value: object, kind: Any) -> Any:
    """With the fields of `kind` alone, in the types that JSON has."""
    return _adapter(kind).dump_python(value, mode="json", warnings=False)


def from_plain(value: object, kind: Any) -> Any:
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError:
        raise KtError(
            "The ranks do not understand each other. Install the same ktpack on every host."
        ) from None


def plan_as_plain(plan: Plan) -> dict[str, Any]:
    layers = plan.partition.layers
    bounds = None if layers is None else [layers.start, layers.stop]
    rest = {name: as_plain(getattr(plan, name), kind) for name, kind in PLAN_FIELDS.items()}
    return {"bounds": bounds, "drafts": plan.footprint.drafts, "rest": rest}


def plan_from_plain(value: dict[str, Any], whole: Footprint, partition: Partition) -> Plan:
    bounds: Sequence[int] | None = value["bounds"]
    served = whole.with_mtp() if value["drafts"] else whole
    held = served.held_by(replace(partition, layers=range(*bounds) if bounds else None))
    rest = {name: from_plain(value["rest"][name], kind) for name, kind in PLAN_FIELDS.items()}
    return Plan(held, **rest)
