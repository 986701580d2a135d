"""Accounts for every tensor of a checkpoint from its headers, before anything is written."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ktconvert.mapping.mismatch import describe_mismatch
from ktconvert.sources.open import open_source
from ktconvert.sources.source import VISION, Source
from ktformats.architecture import Architecture
from ktformats.errors import KtError
from ktformats.families import FAMILIES, read_architecture
from ktformats.parts import MTP_FALLBACKS, Part, TensorSpec, model_parts

ADVICE = "Check that the download is complete and that the config belongs to these weights."
MOST_MISSING = 250_000  # more than any release has; beyond it, the tensors are not even listed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MappedPart:
    part: Part  # without the optional tensors that its source lacks
    source: Source

    @cached_property
    def types(self) -> Mapping[str, str]:
        """As stored, by role. They are kept, since finding one visits every expert."""
        return {role: self.source.stored_type(spec) for role, spec in self.part.tensors.items()}


@dataclass(frozen=True)
class KeyMap:
    architecture: Architecture  # `mtp_layers` counts those that have weights
    source: Source
    mtp_source: Source | None
    parts: list[MappedPart]
    skipped: dict[str, list[str]]  # source tensors, by the reason for leaving them out
    declared_mtp_layers: int

    def log_notices(self) -> None:
        if "vision_config" in self.source.config or VISION in self.skipped:
            log.warning("This model also reads images. Only its text model is converted.")
        if not self.mtp_source and self.architecture.mtp_layers < self.declared_mtp_layers:
            log.warning(
                "The config declares %d MTP layer(s), and the checkpoint has weights for %d. The "
                "pack serves without the rest; --mtp-from takes them from another checkpoint.",
                *(self.declared_mtp_layers, self.architecture.mtp_layers),
            )

    def shared_table(self, spec: TensorSpec) -> tuple[TensorSpec, Source]:
        """The model's own embedding or head, which an MTP layer's may merely repeat.

        It is taken from the MTP layer's checkpoint if possible, where it is rounded the same way.
        """
        role = MTP_FALLBACKS[spec.role]
        table = next(m.part.tensors[role] for m in self.parts if role in m.part.tensors)
        donor = self.mtp_source
        complete = donor and donor.expected(table).items() <= donor.found.items()
        return table, donor if donor and complete else self.source


def open_keymap(source: str | Path, mtp_from: str | Path | None = None) -> KeyMap:
    main = open_source(source)
    donor = None if mtp_from is None else main if mtp_from == source else open_source(mtp_from)
    return map_keys(main, donor)


def map_keys(source: Source, mtp_source: Source | None = None) -> KeyMap:
    """Raises unless the tensors are those that the config implies, in name and in shape."""
    model = read_architecture(source.config)
    body, mtp = _stored_parts(source, model)
    skipped: dict[str, list[str]] = defaultdict(list)
    if mtp_source is None:
        _check(source, body + mtp, skipped, _tied_head(model))
    else:
        _check(source, body, skipped, _tied_head(model) | {"replaced by --mtp-from": mtp})
        donor_body, mtp = _donated_parts(mtp_source, model)
        unused = {"--mtp-from takes only the MTP layers": donor_body}
        _check(mtp_source, mtp, skipped, _tied_head(model) | unused)
    parts = [MappedPart(part, source) for part in body]
    parts += [MappedPart(part, mtp_source or source) for part in mtp]
    stored = replace(model, mtp_layers=len(mtp))
    return KeyMap(stored, source, mtp_source, parts, dict(skipped), model.mtp_layers)


def _stored_parts(source: Source, model: Architecture) -> tuple[list[Part], list[Part]]:
    """The model's parts, and the MTP layers of which the source has any tensor."""
    parts, mtp = model_parts(model), []
    for part in (part for part in parts if part.kind == "mtp"):
        absent = {
            role
            for role, spec in part.tensors.items()
            if source.found.keys().isdisjoint(source.expected(spec))
        }
        if absent == part.tensors.keys() or source.has_other_drafter:
            break
        optional = absent & MTP_FALLBACKS.keys()
        tensors = {role: spec for role, spec in part.tensors.items() if role not in optional}
        mtp.append(replace(part, tensors=tensors))
    return [part for part in parts if part.kind != "mtp"], mtp


def _donated_parts(donor: Source, model: Architecture) -> tuple[list[Part], list[Part]]:
    other = read_architecture(donor.config)
    ours, theirs = _outline(model), _outline(other)
    if ours != theirs:
        raise KtError(
            f"{donor.origin.name} is another model ({theirs}, not {ours}). "
            "Give --mtp-from a checkpoint of the model that is being converted."
        )
    body, mtp = _stored_parts(donor, replace(model, mtp_layers=other.mtp_layers))
    if not mtp:
        raise KtError(
            f"{donor.origin.name} has no MTP weights. Give --mtp-from a checkpoint that has."
        )
    return body, mtp


def _outline(model: Architecture) -> str:
    return (
        f"{FAMILIES[model.family].title} with {len(model.layers)} layers of width {model.hidden} "
        f"and {model.router.experts} experts"
    )


def untied_parts(model: Architecture) -> list[Part]:
    """The embedding, and a head under its own name."""
    return model_parts(replace(model, tied_head=False, layers=(), mtp_layers=0))


def _tied_head(model: Architecture) -> dict[str, list[Part]]:
    """Some checkpoints store a head although it is the embedding."""
    reason = "the config ties the head to the embedding"
    return {reason: untied_parts(model)} if model.tied_head else {}


def _expected(source: Source, parts: list[Part]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for part in parts:
        for spec in part.tensors.values():
            shapes.update(source.expected(spec))
        if len(shapes) > len(source.found) + MOST_MISSING:
            raise KtError(
                f"{source.origin.name} has {len(source.found):,} tensors, and its config implies "
                f"{len(shapes):,} or more. {ADVICE}"
            )
    return shapes


def _check(
    source: Source, parts: list[Part], skipped: dict[str, list[str]], unused: dict[str, list[Part]]
) -> None:
    expected = _expected(source, parts)
    reasons = {name: why for why, those in unused.items() for name in _expected(source, those)}
    unexpected = []
    for name in source.found:
        if name not in expected:
            if reason := reasons.get(name) or source.skip_reason(name):
                skipped[reason].append(name)
            else:
                unexpected.append(name)
    if unexpected or not expected.items() <= source.found.items():
        raise KtError(
            f"The tensors of {source.origin.name} are not those that its config implies.\n"
            f"{describe_mismatch(expected, source.found, unexpected)}\n{ADVICE}"
        )
