"""An interruption costs nothing, and never leaves something that passes for a pack."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

import ktruntime
from convert.tools import contents, conversion_that_calls, edit_json, edit_tensors
from forks import run_script
from ktconvert.convert import convert
from ktconvert.output.workspace import JOURNAL, WORKSPACE
from ktconvert.output.writer import PartWriter
from ktformats.errors import KtError
from ktformats.pack.reader import Pack

OPTIONS = ("--to", "amxint8", "--numa", "2")
SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "first_k_dense_replace": 0}
SMALL |= {"family": "glm4_moe", "mtp": True, "n_routed_experts": 3, "moe_intermediate_size": 256}


@pytest.fixture(scope="module")
def killed(checkpoint, tiny_pack, scratch):
    """A source, its pack's contents, the older pack, and the folder that kill.py has filled."""
    source, old, folder = checkpoint(**SMALL)[0], tiny_pack("qwen3_moe"), scratch()
    status, log = run_script(Path(__file__).with_name("kill.py"), source, folder, old)
    assert status == 0, log
    yield source, contents(tiny_pack(**SMALL)), old, folder
    shutil.rmtree(folder)


def test_killed_at_20_random_points(killed):
    source, whole, _, folder = killed
    outputs = sorted((folder / "new").iterdir())
    assert len(outputs) == 20 and len({len([*output.rglob("*")]) for output in outputs}) > 4
    for number, output in enumerate(outputs):
        if contents(output).get("manifest.json") != whole["manifest.json"]:
            with pytest.raises(KtError, match="not a finished pack"):
                Pack(output)
        convert(source, output, "amxint8", numa=2, threads=(1, 2, 7)[number % 3])
        assert contents(output) == whole and not (output / WORKSPACE).exists(), output.name


def test_killed_at_each_step_of_replacing_a_pack(killed):
    source, whole, old, folder = killed
    outputs = sorted((folder / "replacing").iterdir())
    assert len(outputs) > 25
    for output in outputs:
        if "manifest.json" in (files := contents(output)):
            assert any(pack.items() <= files.items() for pack in (whole, contents(old)))
        else:  # the old pack has gone only if all of the new one is there
            files |= contents(output / WORKSPACE)
            assert {n for n in whole if files.get(n) != whole[n]} <= {"manifest.json", "README.md"}
        convert(source, output, "amxint8", numa=2, force=True)
        assert contents(output) == whole and not (output / WORKSPACE).exists(), output.name


@pytest.fixture
def stop(ktconvert, output, monkeypatch):
    """Converts until the second layer's experts are written, which raises `error`."""

    def run(source, error=KeyboardInterrupt, *flags):
        write = PartWriter._write_rows

        def failing(self, file, *rest):
            if file.startswith("layer-001.experts"):
                raise error
            write(self, file, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(PartWriter, "_write_rows", failing)
            return ktconvert(source, "-o", output, *OPTIONS, *flags, status=1).stderr

    return run


@pytest.mark.parametrize(
    ("error", "flags"), [(KeyboardInterrupt, ()), (OSError(errno.ENOSPC, "Full"), ("--force",))]
)
def test_finished_files_are_not_written_again(
    checkpoint, tiny_pack, ktconvert, stop, output, error, flags
):
    source = checkpoint("qwen3_moe")[0]
    assert "goes on from the last finished layer" in stop(source, error)
    for command in ("inspect", "verify"):
        assert "not a finished pack" in ktconvert(command, output, status=1).stderr
    with pytest.raises(KtError, match="not a finished pack"):
        ktruntime.load(output)
    finished = list(output.rglob("*.safetensors"))
    for path in finished:
        os.utime(path, (0, 0))
    assert "Resuming: 2 of 4" in ktconvert(source, "-o", output, *OPTIONS, *flags).stderr
    assert [(output / path.name).stat().st_mtime for path in finished] == [0] * 4
    assert contents(output) == contents(tiny_pack("qwen3_moe"))


def test_a_finished_file_that_was_lost_is_made_again(
    checkpoint, tiny_pack, ktconvert, stop, output
):
    stop(source := checkpoint("qwen3_moe")[0])
    (output / WORKSPACE / "layer-000.experts-1.safetensors").unlink()
    os.truncate(output / WORKSPACE / "embedding.dense.safetensors", 100)
    ktconvert(source, "-o", output, *OPTIONS)
    assert contents(output) == contents(tiny_pack("qwen3_moe"))


def test_a_lost_file_is_not_taken_from_the_old_pack(checkpoint, tiny_pack, ktconvert, stop, output):
    """The old pack has a file of the same name and size."""
    shutil.copytree(old := tiny_pack("qwen3_moe", seed=1), output)
    stop(source := checkpoint("qwen3_moe")[0], KeyboardInterrupt, "--force")
    assert contents(output) == contents(old)
    (output / WORKSPACE / "layer-000.experts-1.safetensors").unlink()
    assert "Resuming: 1 of 4" in ktconvert(source, "-o", output, *OPTIONS).stderr
    assert contents(output) == contents(tiny_pack("qwen3_moe"))


def new_weights(source, output):
    edit_tensors(source, lambda tensors: tensors["model.embed_tokens.weight"].neg_())


@pytest.mark.parametrize(
    ("change", "flags", "expected"),
    [
        (None, ("--to", "amxint4"), "--to changed"),
        (None, ("--numa", "1", "--dense", "bf16"), "--numa and --dense changed"),
        (new_weights, (), "the source changed"),
        (lambda source, _: edit_json(source / "config.json", rope_theta=5.0), (), "source changed"),
        (lambda _, output: (output / WORKSPACE / JOURNAL).write_text("{"), (), "is damaged"),
    ],
)
def test_a_change_is_noticed(editable, ktconvert, stop, output, change, flags, expected):
    stop(source := editable(hidden_size=64, moe_intermediate_size=256, num_experts=2))
    if change:
        change(source, output)
    before = contents(output / WORKSPACE)
    assert expected in ktconvert(source, "-o", output, *OPTIONS, *flags, status=1).stderr
    assert contents(output / WORKSPACE) == before
    ktconvert(source, "-o", output, *OPTIONS, *flags, "--force")
    ktconvert(source, "-o", fresh := output.with_name("fresh"), *OPTIONS, *flags)
    assert contents(output) == contents(fresh)


def test_a_second_converter_is_kept_out(checkpoint, tiny_pack, output):
    source, whole = checkpoint("qwen3_moe")[0], contents(tiny_pack("qwen3_moe"))
    begun, proceed = Event(), Event()

    def wait(_):
        begun.set()
        proceed.wait()

    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(conversion_that_calls(wait, source, output, "amxint8").run)
            assert begun.wait(60)
            with pytest.raises(KtError, match="Another ktconvert"):
                pool.submit(convert, source, output, "amxint4", force=True).result(60)
        finally:
            proceed.set()
        first.result()
    assert contents(output) == whole
