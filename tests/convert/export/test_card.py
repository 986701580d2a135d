import json
import shutil

import pytest
from huggingface_hub import ModelCard

import tiny_gguf
from convert.tools import SMALLEST, contents
from ktconvert.convert import convert
from pack_edits import exchange


@pytest.fixture
def pack(tiny_pack, output):
    return shutil.copytree(tiny_pack("mixtral", **SMALLEST), output)


@pytest.fixture
def verify(ktconvert, checkpoint, pack, short_text):
    source = checkpoint("mixtral", **SMALLEST)[0]
    return lambda *args, status=0: ktconvert(
        "verify", pack, "--against", source, "--text", short_text, *args, status=status
    )


@pytest.mark.parametrize(
    ("readme", "licence", "shown"),
    [
        ("---\r\nlicense: mit\r\n---\r\n# A model", "mit", "`mit`"),
        ("---\nlicense: other\nlicense_name: '<b>`|x'\n---\n", "other", "` b x`"),
        ("---\nlicense: [mit, llama3]\n---\n", ["mit", "llama3"], "`mit`, `llama3`"),
        ("---\nlicense: [\n---\n", None, "states none"),
        ("No front matter", None, "states none"),
    ],
)
def test_the_source_and_its_licence(editable, big_tmp_path, readme, licence, shown):
    source = editable("mixtral", **SMALLEST)
    (source / "README.md").write_text(readme)
    convert(source, big_tmp_path / "out")
    card = ModelCard.load(big_tmp_path / "out" / "README.md")
    assert card.data.license == licence and shown in card.text
    assert "`mixtral`" in card.text and str(big_tmp_path) not in card.content


def test_the_licence_of_a_gguf_file(checkpoint, big_tmp_path):
    source, file = checkpoint("mixtral", **SMALLEST)[0], big_tmp_path / "model.gguf"
    tiny_gguf.write(source, file, edit=lambda writer, _: writer.add_license("mit"))
    convert(file, big_tmp_path / "out")
    assert ModelCard.load(big_tmp_path / "out" / "README.md").data.license == "mit"


def test_another_readme_survives_conversion(checkpoint, big_tmp_path):
    (big_tmp_path / "README.md").write_text("Mine")
    convert(checkpoint("mixtral", **SMALLEST)[0], big_tmp_path, force=True)
    assert (big_tmp_path / "README.md").read_text() == "Mine"


def test_verify_records_its_figures_and_changes_nothing_else(verify, pack):
    with (pack / "README.md").open("a") as card:
        card.write("The owner's words.\n")
    before, result = contents(pack), verify("--json")
    after, text = contents(pack), (pack / "README.md").read_text()
    assert "Recorded the figures" in result.stderr
    assert f"| {json.loads(result.stdout)['kld']:.4f} |" in text and "None yet" not in text
    assert text.endswith("The owner's words.\n")
    assert before | {"README.md": b""} == after | {"README.md": b""}
    verify()
    assert contents(pack) == after


def test_when_the_card_is_left_alone(verify, pack):
    before = (pack / "README.md").read_text()
    assert "Recorded" not in verify("--no-card").stderr
    pack.chmod(0o555)
    assert "the pack is read-only" in verify().stderr
    pack.chmod(0o755)
    exchange(pack / "layer-000.experts-0.safetensors", "0.gate", "0.up")
    verify(status=1)
    assert (pack / "README.md").read_text() == before
