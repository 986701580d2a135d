"""Asks the three questions in turn. A later one means nothing once an earlier one has failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ktconvert.convert import open_keymap
from ktconvert.downloads import Downloads
from ktconvert.keymap import KeyMap
from ktconvert.verify.findings import Findings
from ktconvert.verify.layers import LayerCheck
from ktconvert.verify.tensors import check_files, compare_tensors
from ktformats.errors import KtError
from ktformats.pack import Pack
from ktformats.text import read_text
from ktkernels.topology import read_topology
from ktruntime.sample_text import sample_ids

WINDOW, MOST_WINDOWS, LEAST_TOKENS = 512, 4, 4


def verify_pack(
    folder: Path, against: str | None = None, mtp_from: str | None = None, text: Path | None = None
) -> Findings:
    found, threads = Findings(), read_topology().threads
    try:
        pack = Pack(folder)
        with _torch_threads(1):
            check_files(pack, threads, found)
            if found.faults:
                return found
            windows = _windows(pack, text)
            keymap = _source(pack, against, mtp_from, found)
            if keymap:
                compare_tensors(pack, keymap, threads, found)
        if not found.faults:
            with _torch_threads(threads), torch.no_grad():
                LayerCheck(pack, keymap, found).run(windows)
    except KtError as error:
        found.faults.append(str(error))
    return found


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _windows(pack: Pack, text: Path | None) -> list[list[int]]:
    size = min(WINDOW, pack.architecture.context)
    ids = sample_ids(pack, size * MOST_WINDOWS, read_text(text)) if text else sample_ids(pack, size)
    if len(ids) < LEAST_TOKENS:
        raise KtError(f"{text} has {len(ids)} tokens. Give a text of a few sentences or more.")
    windows = [ids[start : start + size] for start in range(0, len(ids), size)]
    return [window for window in windows if len(window) >= LEAST_TOKENS]


def _source(pack: Pack, against: str | None, mtp_from: str | None, found: Findings) -> KeyMap | None:
    if against is None:
        found.not_checked.append(
            "whether the tensors are the right ones, and how far the pack is from its source. "
            f"Add --against {pack.manifest.source.name}"
        )
        return None
    keymap = open_keymap(against, mtp_from)
    ours, theirs = (replace(each.architecture, mtp_layers=0) for each in (pack, keymap))
    if differences := [key for key, value in vars(ours).items() if value != vars(theirs)[key]]:
        raise KtError(
            f"{pack.folder} is a pack of another model than {against}: their configs differ in "
            f"{', '.join(differences)}. It was made from {pack.manifest.source.name}."
        )
    if pack.manifest.mtp_source and not mtp_from:
        keymap = replace(keymap, parts=[m for m in keymap.parts if m.part.kind != "mtp"])
        found.not_checked.append(
            f"the MTP layers' origin. Add --mtp-from {pack.manifest.mtp_source.name}"
        )
    elif odd := pack.parts.keys() ^ {mapped.part.name for mapped in keymap.parts}:
        raise KtError(f"Only one of {pack.folder} and {against} has {min(odd)}. Convert again.")
    return replace(keymap, parts=list(Downloads(keymap.parts, None).fetched_parts()))
