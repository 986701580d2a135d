"""`serve` on a checkpoint: the choice of formats, the conversion, and the cache of packs."""

import logging
import os
import shutil
import socket
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import tiny_gguf
from convert.sources.mock_hub import REPO
from convert.sources.test_hub import cache, hub  # noqa: F401
from ktconvert import cached, jobs
from ktconvert.cached import cached_pack
from ktformats.errors import KtError
from ktformats.families import read_architecture
from ktformats.pack.reader import Pack
from ktformats.text import read_json
from ktruntime.cli.source import pack_for
from ktruntime.common import converter, pack_cache
from ktruntime.common.hub import locate
from ktruntime.common.pack_cache import CachedPack, Formats, source_key
from ktruntime.config.options import ModelOptions
from ktruntime.hardware.machine import GB
from ktruntime.hardware.machine_file import sized_hardware
from ktruntime.planning import planner
from ktruntime.planning.formats import choose_formats
from ktruntime.planning.plan import InsufficientMemoryError
from paths import ROOT
from runtime.server.harness import serving, until

ANY, OPTIONS = Formats(), ModelOptions()


@pytest.fixture(autouse=True)
def packs(big_tmp_path, monkeypatch):
    monkeypatch.setenv(pack_cache.CACHE_VARIABLE, str(folder := big_tmp_path / "packs"))
    monkeypatch.chdir(big_tmp_path)
    return folder


@pytest.fixture
def no_converter(monkeypatch):
    monkeypatch.setattr(converter, "CONVERTER", ["false"])


@pytest.fixture
def in_process(monkeypatch):
    """Saves the seconds that the converter's process takes to start."""
    for module in ("ktruntime.cli.source", "ktruntime.planning.source"):
        monkeypatch.setattr(f"{module}.ask_converter", lambda job, **a: getattr(jobs, job)(**a))


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_one_command_serves_a_hub_id_and_the_second_start_needs_nothing(
    hub,  # noqa: F811
    cache,  # noqa: F811
    packs,
    command,
    no_converter,
):
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    env |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with serving(REPO, env=env) as server:
        assert server.complete("Hi", max_tokens=2).model == "model"
        (folder,) = packs.glob("owner--model.*.amxint8.int8")
        said = ("Writing a pack of ", str(folder), "Downloading ", "100%", "Listening on")
        assert sorted(said, key=server.log.index) == list(said)
    assert not list(cache.rglob("*.safetensors")) and Pack(folder).manifest.source.name == REPO

    hub.refusal = "RepoNotFound"
    assert pack_for(REPO.upper(), ANY, OPTIONS) == locate(REPO) == folder
    with pytest.raises(KtError, match="nor a model on the Hub"):
        pack_for(REPO, Formats("amxint4"), OPTIONS)
    assert folder.name in command("cache") and "unfinished" not in command("cache", "list")
    assert "Removed" in command("cache", "remove", REPO) and not folder.exists()


def test_an_interrupted_start_goes_on_in_the_same_format(hub, command, caplog):  # noqa: F811
    hub.on_download = lambda file: file != "model-4.safetensors"
    with pytest.raises(KtError, match="could not be read"):
        cached_pack(REPO, Formats("amxint4"), OPTIONS)
    assert "amxint4.int8  (unfinished)" in command("cache")
    assert not pack_cache.finished_pack(source_key(REPO), ANY)
    hub.on_download, hub.downloads = lambda file: True, []
    logging.getLogger("ktconvert").setLevel(logging.INFO)
    folder = cached_pack(REPO, ANY, OPTIONS)
    assert folder.name.endswith(".amxint4.int8") and "Resuming: 5 of 9" in caplog.text
    assert "model-4.safetensors" in hub.downloads and "model-1.safetensors" not in hub.downloads
    assert len(Pack(folder).parts) == 9


def test_a_second_start_waits_for_the_first(checkpoint, tiny_pack, command, caplog):
    source, found = str(checkpoint("qwen3_moe")[0]), []
    first = CachedPack(source_key(source), Formats("amxint4", "int8"))
    second = threading.Thread(target=lambda: found.append(cached_pack(source, ANY, OPTIONS)))
    with pack_cache.converting(first.key):
        first.folder.mkdir()
        assert "is being converted" in command("cache", "remove", first.folder.name, status=1)
        second.start()
        until(lambda: "Waiting for it" in caplog.text)
        shutil.copytree(tiny_pack("qwen3_moe", "amxint4"), first.folder, dirs_exist_ok=True)
    second.join()
    assert found == [first.folder] and "Writing" not in caplog.text


def test_a_model_that_cannot_fit_is_refused_before_a_download(hub, packs, monkeypatch):  # noqa: F811
    monkeypatch.setattr(planner, "probe_hardware", lambda _: sized_hardware(10**6, [], 2))
    with pytest.raises(InsufficientMemoryError, match="GB more free on the host"):
        cached_pack(REPO, ANY, OPTIONS)
    assert not hub.downloads and not pack_cache.cached_packs()


def test_a_server_that_could_not_start_converts_nothing(checkpoint, command, no_converter):
    serve = "serve", checkpoint("qwen3_moe")[0], "--port"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen on" in command(*serve, taken.getsockname()[1], status=1)
    assert "API key is empty" in command(*serve, 0, "--api-key", "", status=1)
    assert "The converter ended" in command(*serve, 0, status=1)


def test_a_gguf_file_on_the_hub_is_named_by_its_tag(hub, checkpoint, command, in_process):  # noqa: F811
    source = checkpoint("qwen3_moe")[0]
    (file,) = tiny_gguf.write(source, Path("m-Q8_0.gguf"), types="Q8_0")
    hub.files = {file.name: file.read_bytes()}
    for name in (REPO, f"{REPO}:Q8_0"):
        assert command("plan", name, "--ram", "8G") == command("plan", source, "--ram", "8G")
    folder = pack_for(f"{REPO}:{file.name}", ANY, OPTIONS)
    assert folder.name.endswith(".amxint8.int8") and locate(f"{REPO}:{file.name}") == folder
    with pytest.raises(KtError, match="has no GGUF model Q4_K_M"):
        pack_for(f"{REPO}:Q4_K_M", ANY, OPTIONS)


def test_a_gguf_file_is_planned_and_keeps_its_4_bits(checkpoint, command, big_tmp_path, in_process):
    source = checkpoint("qwen3_moe")[0]
    parts = tiny_gguf.write(source, big_tmp_path / "model.gguf", types="Q4_0", split=20)
    assert command("plan", parts[0], "--ram", "8G") == command("plan", source, "--ram", "8G")
    folder = cached_pack(str(parts[0]), ANY, OPTIONS)
    assert folder.name.endswith(".amxint4.int8") and locate(str(parts[1])) == folder
    os.utime(parts[1], ns=(0, 0))
    assert locate(str(parts[0])) == parts[0]


def test_a_changed_checkpoint_never_gets_the_old_pack(editable, no_converter, monkeypatch):
    source = editable()
    usage = SimpleNamespace(free=10**6)  # which is too little for amxint8, where the choice looks
    monkeypatch.setattr(cached, "shutil", SimpleNamespace(disk_usage=lambda _: usage))
    folder = cached_pack(str(source), ANY, OPTIONS)
    assert folder.name.endswith(".amxint4.int8")
    (source / "serve.log").write_text("no part of the model")
    assert pack_for(source.name, ANY, OPTIONS) == folder
    with (source / "tokenizer_config.json").open("a") as file:
        file.write("\n")
    with pytest.raises(KtError, match="The converter ended with status 1"):
        pack_for(source.name, ANY, OPTIONS)


@pytest.mark.parametrize(
    "ram, asked, chosen",
    [
        (64, ANY, ("amxint8", "int8")),
        (36, ANY, ("amxint4", "int8")),  # amxint8 would fit, barely
        (64, Formats("amxint4", "bf16"), ("amxint4", "bf16")),
        (36, Formats("amxint8"), ("amxint8", "int8")),
        (19.2, ANY, ("amxint4", "int4")),  # int8 would leave a context of a few pages
        (18.8, ANY, ("amxint4", "int4")),
        (19.2, Formats(None, "int8"), ("amxint4", "int8")),
    ],
)
def test_the_most_accurate_formats_that_fit_well_are_chosen(shared_models, ram, asked, chosen):
    model = read_architecture(read_json(shared_models / "Qwen3-30B-A3B" / "config.json"))
    hosts = [sized_hardware(int(ram * GB), [], 2)]
    assert choose_formats(model, asked, OPTIONS, hosts) == chosen
    expecting = replace(OPTIONS, expect_format=asked.to)
    assert choose_formats(model, asked._replace(to=None), expecting, hosts) == chosen


def test_removing_a_link_leaves_the_pack_that_was_moved_away(command, packs):
    moved = shutil.copytree(ROOT / "tests/formats/version-1/pack", packs.parent / "moved")
    link, before = CachedPack(source_key(REPO), Formats("amxint4", "int8")), set(moved.iterdir())
    packs.mkdir()
    link.folder.symlink_to(moved)
    assert locate(REPO) == link.folder
    assert "Removed" in command("cache", "remove", REPO)
    assert not link.folder.is_symlink() and set(moved.iterdir()) == before


def test_bad_input_names_the_way_out(command, tiny_pack, editable, packs, monkeypatch):
    (packs / "my-own-files").mkdir(parents=True)
    for name in ("my-own-files", "..", "", REPO):
        assert "lists the names" in command("cache", "remove", name, status=1)
    assert command("cache").startswith("0 pack(s)") and (packs / "my-own-files").exists()
    assert "is none" in command("serve", tiny_pack("qwen3_moe"), "--to", "amxint4", status=1)
    source = editable()
    monkeypatch.setenv(pack_cache.CACHE_VARIABLE, str(source / "config.json"))
    with pytest.raises(KtError, match=f"Set {pack_cache.CACHE_VARIABLE}"):
        cached_pack(str(source), ANY, OPTIONS)
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": ""}.items():
        monkeypatch.setenv(name, str(value))
    assert "Under torchrun" in command("serve", source, "--pp", 2, status=1)
