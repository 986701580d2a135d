"""An interruption costs nothing, and never leaves something that passes for a pack."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

from convert.tools import contents, edit_json, edit_tensors
from ktconvert.convert import convert
from ktconvert.output import JOURNAL
from ktconvert.writer import PartWriter
from ktformats.errors import KtError
from ktformats.pack import Pack

OPTIONS = ("--to", "amxint8", "--numa", "2")


def killed(*args):
    script = Path(__file__).with_name("kill.py")
    result = subprocess.run([sys.executable, script, *args], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return sorted(args[1].iterdir())


def test_killed_at_20_random_points(checkpoint, tiny_pack, big_tmp_path):
    source, whole = checkpoint("glm4_moe", mtp=True)[0], contents(tiny_pack("glm4_moe", mtp=True))
    outputs = killed(source, big_tmp_path)
    assert len(outputs) == 20 and len({len(contents(output)) for output in outputs}) > 4
    for number, output in enumerate(outputs):
        if contents(output).get("manifest.json") != whole["manifest.json"]:
            with pytest.raises(KtError, match="not a finished pack"):
                Pack(output)
        convert(source, output, "amxint8", numa=2, threads=(1, 2, 7)[number % 3])
        assert contents(output) == whole, output.name


def test_killed_at_each_step_of_replacing_a_pack(checkpoint, tiny_pack, big_tmp_path):
    options = {"num_hidden_layers": 1, "num_local_experts": 2}
    source, old = checkpoint("mixtral", **options)[0], tiny_pack("qwen3_moe")
    whole = contents(tiny_pack("mixtral", **options))
    outputs = killed(source, big_tmp_path, old)
    assert len(outputs) > 25
    for output in outputs:
        if "manifest.json" in (files := contents(output)):
            assert any(pack.items() <= files.items() for pack in (whole, contents(old)))
        convert(source, output, "amxint8", numa=2, force=True)
        assert contents(output) == whole, output.name


@pytest.fixture
def stop(ktconvert, output, monkeypatch):
    """Converts until the second layer's experts are written, which raises `error`."""

    def run(source, error=KeyboardInterrupt):
        write = PartWriter._write

        def failing(self, file, offset, data):
            if file.startswith("layer-001.experts") and offset:
                raise error
            write(self, file, offset, data)

        with monkeypatch.context() as patch:
            patch.setattr(PartWriter, "_write", failing)
            return ktconvert(source, "-o", output, *OPTIONS, status=1).stderr

    return run


@pytest.mark.parametrize("flags", [(), ("--force",)])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError(errno.ENOSPC, "No space left")])
def test_finished_files_are_not_written_again(
    checkpoint, tiny_pack, ktconvert, stop, output, error, flags
):
    source = checkpoint("qwen3_moe")[0]
    assert "goes on from the last finished layer" in stop(source, error)
    assert not list(output.glob("*.partial"))
    assert "not a finished pack" in ktconvert("inspect", output, status=1).stderr
    finished = list(output.glob("*.safetensors"))
    for path in finished:
        os.utime(path, (0, 0))
    assert "Resuming: 2 of 4" in ktconvert(source, "-o", output, *OPTIONS, *flags).stderr
    assert [path.stat().st_mtime for path in finished] == [0] * 4
    assert contents(output) == contents(tiny_pack("qwen3_moe"))


def test_a_finished_file_that_was_lost_is_made_again(
    checkpoint, tiny_pack, ktconvert, stop, output
):
    stop(source := checkpoint("qwen3_moe")[0])
    (output / "layer-000.experts-1.safetensors").unlink()
    os.truncate(output / "embedding.dense.safetensors", 100)
    ktconvert(source, "-o", output, *OPTIONS)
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
        (lambda _, output: (output / JOURNAL).write_text("{"), (), "is damaged"),
    ],
)
def test_a_change_is_noticed(editable, ktconvert, stop, output, change, flags, expected):
    stop(source := editable())
    if change:
        change(source, output)
    before = contents(output)
    assert expected in ktconvert(source, "-o", output, *OPTIONS, *flags, status=1).stderr
    assert contents(output) == before
    ktconvert(source, "-o", output, *OPTIONS, *flags, "--force")
    ktconvert(source, "-o", fresh := output.with_name("fresh"), *OPTIONS, *flags)
    assert contents(output) == contents(fresh)


def test_a_second_converter_is_kept_out(checkpoint, tiny_pack, output, monkeypatch):
    source, whole = checkpoint("qwen3_moe")[0], contents(tiny_pack("qwen3_moe"))
    begun, proceed, write = Event(), Event(), PartWriter._write

    def waiting(*args):
        begun.set()
        proceed.wait()
        write(*args)

    monkeypatch.setattr(PartWriter, "_write", waiting)
    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(convert, source, output, "amxint8", 2)
            assert begun.wait(60)
            with pytest.raises(KtError, match="Another ktconvert"):
                pool.submit(convert, source, output, "amxint4", force=True).result(60)
        finally:
            proceed.set()
        first.result()
    assert contents(output) == whole
