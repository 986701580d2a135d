"""A pack on a mock of the Hub, through the real client library."""

import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from huggingface_hub import ModelCard

import ktruntime
from convert.sources.mock_hub import REPO
from convert.sources.test_hub import cache, hub  # noqa: F401
from convert.tools import contents
from ktconvert.convert import convert
from ktformats.errors import KtError
from ktruntime import cli
from ktruntime.common.hub import locate
from ktruntime.server import launch


@pytest.fixture
def server(hub, big_tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(big_tmp_path)
    return hub


@pytest.fixture
def published(server, pack):
    server.files = contents(pack)
    return server


def logits(location):
    with ktruntime.load(location, context=64) as engine:
        return engine.logits([1, 2, 3])


def test_it_is_fetched_once_and_then_works_offline(published, pack, set_offline):
    assert torch.equal(logits(REPO), logits(pack))
    folder = locate(f"{REPO}@{published.commit}")
    assert sorted(published.downloads) == sorted(path.name for path in pack.glob("*.safetensors"))
    set_offline()
    assert locate(REPO) == folder


@pytest.mark.parametrize("words", [[REPO], ["--kt-weight-path", REPO]])
def test_serve_takes_it_without_converting(published, words, monkeypatch):
    served = []
    monkeypatch.setattr(launch, "serve", lambda pack, *_: served.append(pack))
    CliRunner().invoke(cli.main, ["serve", *words], catch_exceptions=False)
    assert served == [locate(REPO)]


@pytest.mark.parametrize("words", [["chat"], ["generate", "Hi"], ["bench"]])
def test_every_other_command_that_runs_a_pack_takes_it(published, words):
    name, *rest = words
    arguments = [REPO, *rest]
    assert locate(REPO) in cli.main.commands[name].make_context(name, arguments).params.values()


def test_an_interrupted_download_goes_on(published, pack):
    published.on_download = lambda file: not file.startswith("head")
    with pytest.raises(KtError, match="could not be read"):
        locate(REPO)
    published.on_download = lambda file: True
    assert contents(locate(REPO)).keys() == contents(pack).keys() - {"README.md"}


def test_a_checkpoint_is_refused_before_its_weights_are_fetched(server):
    with pytest.raises(KtError, match=f"ktconvert {REPO}"):
        locate(REPO)
    assert not server.downloads


def test_a_mistyped_name(server, big_tmp_path):
    result = CliRunner().invoke(cli.main, ["serve", "packs/typo"], catch_exceptions=False)
    assert result.exit_code == 1 and "neither a path here nor a model on the Hub" in result.stderr
    (big_tmp_path / "packs").mkdir()
    for path in ("packs/typo", "typo", f"./{REPO}", f"{REPO}/"):
        with pytest.raises(KtError, match=r"is not a folder\. Give the pack"):
            ktruntime.load(path)


def test_the_card_names_a_source_on_the_hub(server, big_tmp_path):
    server.files["README.md"] = b"---\nlicense: apache-2.0\n---\n"
    convert(REPO, big_tmp_path / "out")
    card = ModelCard.load(big_tmp_path / "out" / "README.md")
    assert (card.data.base_model, card.data.license) == (REPO, "apache-2.0")
    assert server.commit in card.text


def test_a_local_pack_does_not_import_the_hub_s_client(big_tmp_path):
    (big_tmp_path / REPO).mkdir(parents=True)
    code = f"""
import sys, ktruntime.cli
assert ktruntime.common.hub.locate("{REPO}").is_dir() and "huggingface_hub" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], cwd=big_tmp_path, check=True)
