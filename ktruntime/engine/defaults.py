"""Sampling values: the pack's, unless a request gives its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ktformats.errors import KtError
from ktformats.pack.reader import GENERATION_CONFIG, Pack
from ktruntime.engine.request import RANGES, SAMPLING_FIELDS, Sampling
from ktruntime.text.config import read_config


def default_sampling(pack: Pack) -> Sampling:
    config = read_config(pack, GENERATION_CONFIG)
    try:
        return configured_sampling(config)
    except KtError as error:
        raise pack.damaged(f"in {GENERATION_CONFIG}, {str(error).rstrip('.')}") from None


def configured_sampling(config: Mapping[str, Any]) -> Sampling:
    greedy = {"temperature": 0} if config.get("do_sample") is False else {}
    return with_overrides(Sampling(), {name: config.get(name) for name in RANGES} | greedy)


def with_overrides(defaults: Sampling, values: Mapping[str, Any]) -> Sampling:
    """None keeps the default."""
    if unknown := values.keys() - SAMPLING_FIELDS:
        known = ", ".join(SAMPLING_FIELDS)
        raise KtError(f"Unknown sampling option {min(unknown)!r}. Known: {known}.")
    return replace(defaults, **{name: value for name, value in values.items() if value is not None})
