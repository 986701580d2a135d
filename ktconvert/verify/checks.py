"""Checks the files, the tensors, and then the layers. It stops after the first that fails."""

from pathlib import Path

from ktconvert.calibration.text import read_corpus
from ktconvert.mapping.servable import COPIED_FILES, warn_of_bad_template
from ktconvert.origin import open_origin, outline, require_same_model
from ktconvert.sources.source import Source
from ktconvert.verify.findings import Findings
from ktconvert.verify.layers import LayerCheck
from ktconvert.verify.reference import LEAST_TOKENS, MOST_WINDOWS, WINDOW, Reference
from ktconvert.verify.tensors import TensorCheck
from ktconvert.workers import worker_threads
from ktformats.errors import DamagedPackError, KtError
from ktformats.pack.reader import CHAT_TEMPLATE, Pack
from ktruntime.common.console import USER_ERRORS, explain
from ktruntime.engine.defaults import default_sampling
from ktruntime.text.sample_text import sample_ids


def verify_pack(
    folder: Path,
    against: str | None = None,
    mtp_from: str | None = None,
    text: Path | None = None,
    reference_file: Path | None = None,
    save_reference: Path | None = None,
) -> Findings:
    found = Findings()
    try:
        pack = Pack(folder)
        found.source = pack.manifest.source.name
        reference = Reference.load(reference_file) if reference_file else None
        # Mistyped arguments are found before the checksums, which take minutes.
        windows = reference.windows if reference else _windows(pack, text)
        keymap = open_origin(pack, against, mtp_from) if against else None
        differences = _compare_small_files(pack, keymap.source) if keymap else []
        if reference:
            require_same_model(pack, outline(pack.architecture) | reference.model, reference_file)
        default_sampling(pack)
        warn_of_bad_template(pack.small_file(CHAT_TEMPLATE))
        with worker_threads() as workers:
            tensors = TensorCheck(pack, workers, found)
            tensors.check_files()
            if found.faults:
                return found
            if keymap:
                found.compared_with = "source"
                reference = Reference(found.source, pack.config, windows)
                if (donor := pack.manifest.mtp_source) and not mtp_from:
                    found.not_checked.append(f"the MTP layers' origin. Add --mtp-from {donor.name}")
                found.faults += differences
                tensors.compare_source(keymap, reference)
            elif reference:
                found.compared_with = "reference file"
                tensors.compare_sketches(reference)
            else:
                found.not_checked.append(
                    "whether the tensors are the right ones, and how far the pack is from its "
                    f"source. Add --against {found.source}"
                )
            if not found.faults:
                LayerCheck(pack, keymap, reference, workers, found).run(windows)
        if save_reference and reference and not found.faults:
            reference.save(save_reference)
    except USER_ERRORS as error:
        found.undecided = not (found.faults or isinstance(error, DamagedPackError))
        found.faults.append(explain(error))
    return found


def _compare_small_files(pack: Pack, source: Source) -> list[str]:
    """No other check would notice a wrong tokenizer. The config is compared by its meaning."""
    originals = source.small_files()
    return [
        f"{name} is not as in the source. Convert again, or check that this is the pack's source."
        for name in COPIED_FILES
        if pack.small_file(name) != originals.get(name)
    ]


def _windows(pack: Pack, text: Path | None) -> list[list[int]]:
    size = min(WINDOW, pack.architecture.context)
    ids = (
        sample_ids(pack, size * MOST_WINDOWS, read_corpus(text)) if text else sample_ids(pack, size)
    )
    if len(ids) < LEAST_TOKENS:
        raise KtError(f"{text} has {len(ids)} tokens. Give a text of a few sentences or more.")
    windows = [ids[start : start + size] for start in range(0, len(ids), size)]
    return [window for window in windows if len(window) >= LEAST_TOKENS]
