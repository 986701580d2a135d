"""What the runtime would refuse is said by the conversion and by verify."""

import shutil

import pytest

from convert.tools import SMALLEST, edit_json
from ktformats.pack.manifest import describe_file, read_manifest, write_manifest
from ktformats.pack.reader import GENERATION_CONFIG, Pack
from ktruntime.engine.defaults import default_sampling

OPTIONS = ("--to", "amxint8")


def copy_with(file, pack, folder):
    """A copy of the pack that has this file, under a valid checksum."""
    shutil.copy(file, shutil.copytree(pack, folder))
    manifest = read_manifest(folder)
    manifest.files[file.name] = describe_file(file)
    write_manifest(folder, manifest)
    return folder


@pytest.mark.parametrize("values", [{"temperature": -1}, {"top_p": "0.9", "do_sample": False}])
def test_sampling_that_the_runtime_refuses(editable, tiny_pack, refused, ktconvert, output, values):
    edit_json(file := editable() / GENERATION_CONFIG, **values)
    fault = f"{next(iter(values))} must be a number"
    assert fault in refused(file.parent)
    assert fault in ktconvert(file.parent, "-o", output, *OPTIONS, "--dry-run").stderr
    pack = copy_with(file, tiny_pack("qwen3_moe"), output)
    assert fault in ktconvert("verify", pack, status=1).stderr


def test_a_greedy_model_s_temperature_is_not_read(editable, ktconvert, output):
    edit_json(
        file := editable("mixtral", **SMALLEST) / GENERATION_CONFIG, temperature=-1, do_sample=False
    )
    assert "Warning" not in ktconvert(file.parent, "-o", output, *OPTIONS).stderr
    assert default_sampling(Pack(output)).temperature == 0


def test_a_template_that_does_not_compile_gets_a_warning(editable, ktconvert, output):
    ((source := editable("mixtral", **SMALLEST)) / "chat_template.jinja").write_text("{% if")
    convert = source, "-o", output, *OPTIONS
    for command in ((*convert, "--dry-run"), convert, ("verify", output)):
        message = ktconvert(*command).stderr
        assert "has an error in line 1" in message and "--chat-template" in message
