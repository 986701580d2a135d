"""A conversion from start to end: validate, check the disk, write part by part, seal."""

import errno
import json
import logging
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path

import xxhash
from huggingface_hub import constants
from tqdm import tqdm

from ktconvert.calibration.calibrator import Calibrator
from ktconvert.calibration.notices import warn_of_plain_rounding, warn_of_rare_experts
from ktconvert.calibration.text import MOST_TOKENS, read_calibration_text, token_windows
from ktconvert.downloads import Downloads, hub_repo
from ktconvert.mapping.copies import tied_head_fault, without_copies
from ktconvert.mapping.keymap import KeyMap, MappedPart, open_keymap
from ktconvert.mapping.recipe import Target
from ktconvert.mapping.servable import check_sampling, warn_of_bad_template
from ktconvert.output.disk import SMALL_FILES_ALLOWANCE, human, locked, require_space
from ktconvert.output.folder import Output
from ktconvert.output.model_card import card_text
from ktconvert.output.workspace import DOWNLOADS, WORKSPACE, Workspace
from ktconvert.sources.source import Source
from ktconvert.workers import worker_threads
from ktformats.errors import KtError
from ktformats.pack.manifest import VERSION, Manifest
from ktformats.pack.reader import CHAT_TEMPLATE, TOKENIZER
from ktkernels.threads.topology import read_topology

log = logging.getLogger(__name__)


def convert(
    source: str | Path,
    output: Path,
    to: str = "amxint4",
    numa: int = 1,
    dense: str = "int8",
    *,
    mtp_from: str | Path | None = None,
    force: bool = False,
    threads: int | None = None,
    calibrate: Path | None = None,
) -> Manifest:
    """Writes a pack, or finishes the one that the same call began."""
    text = read_calibration_text(calibrate) if calibrate else None
    target = Target(to, numa, dense, calibration=text)
    keymap = open_keymap(source, mtp_from)
    return Conversion(keymap, target, output, force).run(threads)


class Conversion:
    def __init__(
        self,
        keymap: KeyMap,
        target: Target,
        folder: Path,
        force: bool = False,
        low_disk: bool = False,
    ) -> None:
        self.keymap, self.target, self.folder, self._force = keymap, target, Path(folder), force
        keymap.log_notices()
        self._staging = self.folder / WORKSPACE / DOWNLOADS if low_disk else None
        if low_disk and not any(map(hub_repo, keymap.parts)):
            raise KtError("--low-disk is for a Hub id, and this source is already on the disk.")

    def downloads(self, finished: frozenset[str] = frozenset()) -> Downloads:
        parts = [mapped for mapped in self.keymap.parts if mapped.part.name not in finished]
        return Downloads(parts, self._staging)

    def check_output(self) -> Output:
        """Raises if the folder is taken or the disk is too small. Changes nothing."""
        for source in filter(None, (self.keymap.source, self.keymap.mtp_source)):
            path = Path(source.origin.name)
            if not source.origin.revision and path.resolve().is_relative_to(self.folder.resolve()):
                raise KtError(
                    f"{self.folder} holds the source, which is never overwritten. "
                    "Give -o another folder."
                )
        output = Output(self.folder, self._job(), self._force)
        size = self.target.sizes(self.keymap).total + SMALL_FILES_ALLOWANCE - output.held_bytes()
        if text := self.target.calibration:  # two saved states of two float32 vectors a token
            size += 16 * min(len(text.encode()), MOST_TOKENS) * self.keymap.architecture.hidden
        needs = [(self.folder, size)]
        advice = "Free some, or give -o a folder on another disk."
        if output.replaces_pack:
            advice += " The old pack is kept until the new one is finished, unless you delete it."
        if fetched := self.downloads(frozenset(output.work.parts)).peak_bytes():
            needs.append((self._staging or Path(constants.HF_HUB_CACHE), fetched))
            advice += "" if self._staging else " --low-disk keeps only a few source shards."
        require_space(needs, advice)
        return output

    def small_files(self) -> dict[str, bytes]:
        files = self.keymap.source.small_files()
        check_sampling(files, self.keymap.source.origin)
        return files

    def run(self, threads: int | None = None) -> Manifest:
        small_files = self.small_files()
        if CHAT_TEMPLATE not in small_files:
            log.warning("The checkpoint has no chat template, so the pack will have none.")
        calibrator = self.calibrator(small_files)
        if fault := tied_head_fault(self.keymap):
            raise KtError(fault)
        if not self.folder.is_dir():
            self.check_output()  # a refusal leaves no new folder behind
        with locked(self.folder):
            output = self.check_output()
            with _resumable(output):
                names = [mapped.part.name for mapped in self.keymap.parts]
                if calibrator and (state := output.work.rewind_to_state(names)):
                    calibrator.load(state)
                output.begin()
                self._write_parts(output.work, threads or read_topology().threads, calibrator)
                manifest = self._manifest(output.work, small_files)
                output.finish(manifest, card_text(manifest, self.keymap.source))
        warn_of_rare_experts(manifest)
        warn_of_bad_template(small_files.get(CHAT_TEMPLATE))
        return manifest

    def check_small_files(self) -> None:
        """What `run` would say of them."""
        small_files = self.small_files()
        self.calibrator(small_files)
        warn_of_bad_template(small_files.get(CHAT_TEMPLATE))

    def calibrator(self, small_files: dict[str, bytes]) -> Calibrator | None:
        if self.target.calibration is None:
            return None
        model = self.keymap.architecture
        windows = token_windows(self.target.calibration, small_files[TOKENIZER], model.vocab)
        calibrator = Calibrator(model, windows)
        log.info("Calibrating on %d tokens.", calibrator.tokens)
        warn_of_plain_rounding(self.keymap, self.target)
        return calibrator

    def _job(self) -> dict[str, str]:
        target = self.target
        return {
            "the source": _fingerprint(self.keymap.source),
            "--mtp-from": _fingerprint(self.keymap.mtp_source),
            "--to": target.to,
            "--numa": str(target.numa),
            "--dense": target.dense,
            "--keep-nibbles": str(target.keep_nibbles),
            "--calibrate": xxhash.xxh3_128_hexdigest(repr(target.calibration).encode()),
            "the version of ktpack": version("ktpack"),
        }

    def _write_parts(self, work: Workspace, threads: int, calibrator: Calibrator | None) -> None:
        from ktconvert.output.writer import PartWriter  # numba: not for a dry run
        from ktkernels.codecs import feedback, quantize
        from ktkernels.compiler.native import compile_kernels

        compile_kernels(quantize, *([feedback] if calibrator else []))
        finished = frozenset(work.parts)
        sizes = {mapped.part.name: _source_bytes(mapped) for mapped in self.keymap.parts}
        total, done = sum(sizes.values()), sum(sizes[name] for name in finished)
        log.info(
            "Converting %s of weights to %s in %d shard(s) on %d thread(s).",
            *(human(total), self.target.to, self.target.numa, threads),
        )
        if finished:
            log.info("Resuming: %d of %d parts are finished.", len(finished), len(sizes))
        committed: Future[None] | None = None
        with (
            ThreadPoolExecutor(1) as committer,  # hashes and syncs beside the next part's jobs
            worker_threads(threads) as pool,
            closing(self.downloads(finished).fetched_parts()) as parts,
            _progress(total, done) as bar,
        ):
            for mapped in parts:
                name = mapped.part.name
                bar.set_description(name, refresh=False)
                mapped = without_copies(mapped, self.keymap, pool)
                writer = PartWriter(mapped, self.target, work.folder, calibrator)
                for share in writer.write(pool):
                    bar.update(done + int(share * sizes[name]) - bar.n)
                done += sizes[name]
                if committed:
                    committed.result()
                if calibrator:
                    work.save_state(name, calibrator.save)
                committed = committer.submit(work.commit, writer.record(), writer.files)
        if committed:
            committed.result()

    def _manifest(self, work: Workspace, small_files: dict[str, bytes]) -> Manifest:
        parts = [work.parts[mapped.part.name] for mapped in self.keymap.parts]
        files = {name: work.add_small_file(name, data) for name, data in small_files.items()}
        donor = self.keymap.mtp_source
        return Manifest(
            format="ktpack",
            version=VERSION,
            shards=self.target.numa,
            source=self.keymap.source.origin,
            mtp_source=donor.origin if donor else None,
            parts=[part.record for part in parts],
            files=files | {name: file for part in parts for name, file in part.files.items()},
        )


def _source_bytes(mapped: MappedPart) -> int:
    return sum(map(mapped.source.stored_bytes, mapped.part.tensors.values()))


def _fingerprint(source: Source | None) -> str:
    if source is None:
        return ""
    state = json.dumps([source.fingerprint(), source.config], sort_keys=True, default=str)
    return xxhash.xxh3_128_hexdigest(state.encode())


def _progress(total: int, done: int) -> tqdm:
    """A log file gets a line now and then, not ten a second."""
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(total=total, initial=done, unit="B", unit_scale=True, mininterval=interval)


@contextmanager
def _resumable(output: Output) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        output.work.discard_unfinished_files()
        if output.replaces_pack and not output.finishing:
            log.info(
                "The old pack is unchanged. The new one's parts are in %s.", output.work.folder
            )
        if isinstance(error, KeyboardInterrupt):
            log.info("Interrupted. The same command goes on from the last finished layer.")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise KtError(
                f"The disk has no room for {output.folder} ({error.strerror}). Free some space, "
                "then run the same command: it goes on from the last finished layer."
            ) from None
        raise
