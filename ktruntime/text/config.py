"""Reads a pack's config files, and the stop ids that they name."""

from typing import Any

from ktformats.families import text_config
from ktformats.pack.reader import CONFIG, GENERATION_CONFIG, Pack
from ktformats.text import decode_json


def read_config(pack: Pack, name: str) -> dict[str, Any]:
    data = pack.small_file(name)
    return {} if data is None else decode_json(data, pack.folder / name)


def configured_stop_ids(pack: Pack) -> frozenset[int]:
    config = read_config(pack, CONFIG)
    ids: list[object] = []
    for values in (config, text_config(config), read_config(pack, GENERATION_CONFIG)):
        listed = values.get("eos_token_id")
        ids += listed if isinstance(listed, list) else [listed]
    return frozenset(id for id in ids if isinstance(id, int) and 0 <= id < pack.architecture.vocab)
