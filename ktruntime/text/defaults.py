"""What a pack's config files say about generating."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from ktformats.errors import KtError
from ktformats.families import text_config
from ktformats.pack import CONFIG, GENERATION_CONFIG, Pack
from ktformats.text import decode_json
from ktruntime.engine.request import RANGES, Sampling


def read_config(pack: Pack, name: str) -> dict[str, Any]:
    data = pack.small_file(name)
    return {} if data is None else decode_json(data, pack.folder / name)


def configured_stop_ids(pack: Pack) -> frozenset[int]:
    config, ids = read_config(pack, CONFIG), set()
    for values in (config, text_config(config), read_config(pack, GENERATION_CONFIG)):
        listed = values.get("eos_token_id")
        ids |= set(listed) if isinstance(listed, list) else {listed}
    return frozenset(id for id in ids if isinstance(id, int) and 0 <= id < pack.architecture.vocab)


def default_sampling(pack: Pack) -> Sampling:
    config = read_config(pack, GENERATION_CONFIG)
    values = {name: config.get(name) for name in RANGES}
    if config.get("do_sample") is False:
        values["temperature"] = 0
    try:
        return with_overrides(Sampling(), values)
    except KtError as error:
        raise pack.damaged(f"in {GENERATION_CONFIG}, {str(error).rstrip('.')}") from None


def with_overrides(defaults: Sampling, values: Mapping[str, Any]) -> Sampling:
    """None keeps the default."""
    known = [item.name for item in fields(Sampling)]
    if unknown := values.keys() - known:
        raise KtError(f"Unknown sampling option {min(unknown)!r}. Known: {', '.join(known)}.")
    return replace(defaults, **{name: value for name, value in values.items() if value is not None})
