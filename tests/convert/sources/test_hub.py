"""Hub ids, through the real client library against a mock."""

import functools
import json
import shutil
import threading
from collections import defaultdict
from multiprocessing.dummy import DummyProcess

import pytest
from huggingface_hub import constants
from safetensors.torch import load, save

import tiny
import tiny_gguf
from convert.sources.mock_hub import REPO, MockHub
from convert.tools import contents
from ktconvert.origin import open_origin
from ktconvert.sources.files import Files
from ktconvert.sources.gguf.splits import choose_model
from ktformats.errors import KtError
from ktformats.pack.reader import Pack
from pack_edits import edit_manifest

SIZES = {"num_hidden_layers": 6, "n_routed_experts": 4, "head_dim": 32}
SIZES |= dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
MODEL = {"family": "glm4_moe", "mtp": True, **SIZES}
OPTIONS = ("--to", "amxint8", "--numa", "2")


@pytest.fixture
def cache(big_tmp_path):
    return big_tmp_path / "cache"


@functools.cache
def by_layer(folder):
    """A checkpoint's files, with a shard per layer, and one for the rest."""
    files, shards = contents(folder), defaultdict(dict)
    for name, tensor in load(files.pop("model.safetensors")).items():
        number = name.split(".")[2] if ".layers." in name else "rest"
        shards[f"model-{number}.safetensors"][name] = tensor
    index = {"weight_map": {name: file for file, held in shards.items() for name in held}}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    return files | {file: save(held) for file, held in shards.items()}


@pytest.fixture
def hub(checkpoint, cache, monkeypatch):
    with MockHub() as server:
        server.files = dict(by_layer(checkpoint(**MODEL)[0]))
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("ktruntime.common.hub.WAITS", (0, 0, 0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        for thread in threading.enumerate():  # a failed command leaves its other downloads running
            if isinstance(thread, DummyProcess):
                thread.join(10)
        server.shutdown()


@pytest.fixture
def assert_same_pack(tiny_pack):
    def check(output):
        files, local = contents(output), contents(tiny_pack(**MODEL))
        name_the_source = {"manifest.json": b"", "README.md": b""}
        assert files | name_the_source == local | name_the_source
        assert all(path.is_file() for path in output.iterdir())

    return check


def test_a_dry_run_reads_only_headers(hub, ktconvert, output):
    assert "Downloads need" in ktconvert(REPO, "-o", output, *OPTIONS, "--dry-run").stdout
    assert not hub.downloads and 0 < hub.range_bytes < 50_000
    assert json.loads(ktconvert("inspect", REPO, "--json").stdout)["mtp_layers"] == 1
    assert not hub.downloads


def test_a_dry_run_of_a_4_bit_source_reads_no_weights(hub, checkpoint, ktconvert, output):
    hub.files = contents(checkpoint("kimi_k2", quant="int4")[0])
    result = ktconvert(REPO, "-o", output, "--to", "amxint4", "--calibrate", "--dry-run")
    assert "keep the source's 4-bit levels" in result.stderr
    header = int.from_bytes(hub.files["model.safetensors"][:8], "little")
    assert hub.range_bytes <= header + 64


def test_a_wrong_key_is_found_before_any_download(hub, refused):
    hub.files["config.json"] = json.dumps(tiny.config("glm4_moe", num_hidden_layers=8)).encode()
    assert "Missing" in refused(REPO) and not hub.downloads


def test_shards_stay_in_the_cache(hub, ktconvert, output, assert_same_pack, set_offline):
    ktconvert(REPO, "-o", output, *OPTIONS)
    assert_same_pack(output)
    origin = Pack(output).manifest.source
    assert (origin.name, origin.revision) == (REPO, hub.commit)
    ktconvert(f"{REPO}@{hub.commit}", "-o", output, *OPTIONS, "--force", "--low-disk")
    assert len(hub.downloads) == 8
    set_offline()
    assert "cached copy" in ktconvert(REPO, "-o", output, *OPTIONS, "--force").stderr
    assert Pack(output).manifest.source == origin
    assert_same_pack(output)


def test_low_disk_holds_a_few_shards(hub, ktconvert, output, cache, assert_same_pack):
    held = []
    hub.on_download = lambda _: held.append(len(list(output.rglob("model-*.safetensors")))) or True
    ktconvert(REPO, "-o", output, *OPTIONS, "--low-disk")
    assert len(hub.downloads) == 8 and 0 < max(held) <= 2  # and the one that is arriving
    assert not list(cache.rglob("*.safetensors"))
    assert_same_pack(output)


def test_a_failed_download_is_resumed(hub, ktconvert, output, assert_same_pack):
    command = (REPO, "-o", output, *OPTIONS, "--low-disk")
    hub.on_download = lambda file: file != "model-4.safetensors"
    assert "run the same command again" in ktconvert(*command, status=1).stderr
    hub.on_download, hub.commit = lambda file: True, "b" * 40
    assert "the source changed" in ktconvert(*command, status=1).stderr
    hub.downloads, hub.commit = [], "a" * 40
    ktconvert(*command)
    assert not {f"model-{layer}.safetensors" for layer in range(4)} & set(hub.downloads)
    assert_same_pack(output)


def test_mtp_from_downloads_only_that_layers_shard(hub, checkpoint, ktconvert, output):
    source = checkpoint("glm4_moe", **SIZES)[0]
    ktconvert(source, "-o", output, *OPTIONS, "--mtp-from", REPO)
    assert hub.downloads == ["model-6.safetensors"]
    assert "mtp_head" not in Pack(output).parts["mtp-000"].tensors


def test_a_pack_s_sources_are_opened_at_their_recorded_revisions(hub, tiny_pack, output):
    origins = {
        key: {"name": REPO, "revision": letter * 40, "format": "safetensors"}
        for key, letter in {"source": "b", "mtp_source": "c"}.items()
    }
    edit_manifest(shutil.copytree(tiny_pack(**MODEL), output), **origins)
    open_origin(Pack(output), f"{REPO}/", REPO)
    open_origin(Pack(output), REPO.upper(), f"{REPO}@other")
    assert hub.revisions == ["b" * 40, "c" * 40, "b" * 40, "other"]


def test_refusals(hub, refused, set_offline):
    assert "neither a path here nor a model on the Hub" in refused("owner/other")
    hub.honours_ranges = False
    assert "hf download" in refused(REPO)
    hub.files = {"model-Q4_K_M.gguf": b"GGUF"}
    hub.honours_ranges = True
    assert "does not start with a GGUF header" in refused(REPO)
    hub.refusal = "GatedRepo"
    assert "is gated" in refused(REPO)
    hub.refusal = "RevisionNotFound"
    assert "no such revision" in refused(f"{REPO}@nope")
    set_offline()
    assert "could not be read from the Hub" in refused(REPO)


def test_a_split_gguf_by_its_tag(hub, checkpoint, ktconvert, big_tmp_path, output, set_offline):
    folder, name = checkpoint("glm4_moe", **SIZES | {"num_hidden_layers": 2})[0], f"{REPO}:q8_0"
    parts = tiny_gguf.write(folder, big_tmp_path / "m-Q8_0.gguf", types="Q8_0", split=16)
    wanted = {f"Q8_0/{part.name}": part.read_bytes() for part in parts}
    hub.files = wanted | {"m-Q4_K_M.gguf": b"", "mmproj-Q8_0.gguf": b"", "config.json": b"{}"}
    assert "Downloads need" in ktconvert(name, "-o", output, *OPTIONS, "--dry-run").stdout
    assert not hub.downloads and hub.range_bytes < 50_000
    ktconvert(parts[0], "-o", local := big_tmp_path / "local", *OPTIONS)
    name_the_source = {"manifest.json": b"", "README.md": b""}
    for options in (("--low-disk",), ("--force",)):
        hub.downloads = []
        ktconvert(name, "-o", output, *OPTIONS, *options)
        assert sorted(hub.downloads) == sorted(wanted)
        assert contents(output) | name_the_source == contents(local) | name_the_source
    origin = Pack(output).manifest.source
    assert (origin.name, origin.revision, origin.format) == (name, hub.commit, "gguf")
    assert f"base_model: {REPO}\n" in (output / "README.md").read_text()
    assert open_origin(Pack(output), name, None).source.origin == origin
    assert hub.revisions[-1] == hub.commit
    del hub.files[list(wanted)[1]]
    assert "must upload every part" in ktconvert("inspect", name, status=1).stderr
    set_offline()
    assert "cached copy" in ktconvert("inspect", f"{REPO}@{hub.commit}:Q8_0").stderr


UPLOAD = ["m-BF16.gguf", "m-F16.gguf", "m.Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf"]
UPLOAD += ["a/m-Q6_K.gguf", "b/m-Q6_K.gguf", "mmproj-F32.gguf", "mtp-m-Q8_0.gguf", "README.md"]


@pytest.mark.parametrize(
    ("tag", "file"),
    [("f16", 1), ("Q4_K_M", 2), ("UD-Q4_K_M", 3), ("Q2_K_XL", 4), (UPLOAD[6], 6), (UPLOAD[8], 8)],
)
def test_a_tag_chooses_one_model(tag, file):
    assert choose_model(Files(REPO, None, dict.fromkeys(UPLOAD, 0), {}), tag) == UPLOAD[file]


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        (None, f"several GGUF models. Choose one, as in {REPO}:Q6_K. It has Q6_K, BF16, F16, UD-"),
        *((tag, f"has no GGUF model {tag}") for tag in ("Q4_K", "F32", "Q8_0", "README.md")),
        ("Q6_K", "after the colon: a/m-Q6_K.gguf, b/m-Q6_K.gguf"),
    ],
)
def test_a_tag_that_chooses_none_or_several(tag, message):
    with pytest.raises(KtError, match=message):
        choose_model(Files(REPO, None, dict.fromkeys(UPLOAD, 0), {}), tag)
