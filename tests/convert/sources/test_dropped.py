"""Transfers from a mock of the Hub that break off."""

import errno
import json
import shutil
from collections import Counter

import pytest
from click.testing import CliRunner
from huggingface_hub import file_download

from convert.sources.mock_hub import REPO
from convert.sources.test_hub import MODEL, OPTIONS, assert_same_pack, cache, hub  # noqa: F401
from convert.tools import contents
from ktformats.errors import KtError
from ktruntime import cli
from ktruntime.common.hub import locate

SHARD = "model-4.safetensors"
CAS = RuntimeError("Data processing error: CAS service error : IO Error: Timer expired")


@pytest.fixture
def server(hub, big_tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(big_tmp_path)
    return hub


@pytest.fixture
def xet(server, monkeypatch):
    """`xet(file, *errors)`: the client's call into Xet raises these, and then gives the file."""
    server.xet, pending, tries = True, {}, Counter()

    def xet_get(*, incomplete_path, xet_file_data, **_):
        tries[file := xet_file_data.file_hash] += 1
        data = server.files[file]
        incomplete_path.write_bytes(data[:100] if pending.get(file) else data)
        if pending.get(file):
            raise pending[file].pop()

    monkeypatch.setattr(file_download, "xet_get", xet_get)
    monkeypatch.setattr(file_download, "is_xet_available", lambda: True)
    return lambda file, *errors: pending.update({file: list(errors)}) or tries


def test_every_kind_of_xet_error_is_retried(xet, ktconvert, output, assert_same_pack):  # noqa: F811
    tries = xet(SHARD, CAS, ConnectionError("503"), TimeoutError("slow"), OSError("I/O error"))
    assert ktconvert(REPO, "-o", output, *OPTIONS).stderr.count("Retrying") == 4
    assert tries[SHARD] == 5
    assert_same_pack(output)


@pytest.mark.parametrize("flags", [(), ("--low-disk",)])
def test_the_same_command_resumes(xet, ktconvert, output, assert_same_pack, flags):  # noqa: F811
    tries, command = xet(SHARD, *[CAS] * 5), (REPO, "-o", output, *OPTIONS, *flags)
    message = ktconvert(*command, status=1).stderr.rpartition("Error: " + REPO)[2]
    assert "Timer expired" in message and "run the same command again" in message
    assert "Resuming" in ktconvert(*command).stderr
    assert tries[SHARD] == 6 and tries["model-0.safetensors"] == 1
    assert_same_pack(output)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CAS service error : IO Error: No space left on device (os error 28)"),
        OSError(errno.ENOSPC, "No space left on device"),
    ],
)
def test_a_full_disk_is_not_blamed_on_the_connection(xet, ktconvert, output, error):
    tries = xet("model-rest.safetensors", error)
    assert "no room for the download" in ktconvert(REPO, "-o", output, *OPTIONS, status=1).stderr
    assert tries["model-rest.safetensors"] == 1


def test_listings_and_headers_are_asked_for_again(server, ktconvert):
    expected, seen = ktconvert("inspect", REPO).stdout, Counter()

    def drops_once(request):
        seen[key := (request.path, request.headers["Range"])] += 1
        return seen[key] == 1

    server.drops = drops_once
    assert ktconvert("inspect", REPO).stdout == expected
    assert len(seen) > 8 and set(seen.values()) == {2}


def test_a_published_pack_is_retried_and_resumed(server, xet, tiny_pack):
    server.files = contents(tiny_pack(**MODEL))
    tries = xet(file := "head.dense.safetensors", *[CAS] * 6)
    with pytest.raises(KtError, match=r"Timer expired.*same command"):
        locate(REPO)
    assert contents(locate(REPO)).keys() == server.files.keys() - {"README.md"}
    assert tries[file] == 7 and tries["embedding.dense.safetensors"] == 1


def test_plan_tells_packs_from_checkpoints(server, tiny_pack, cache, set_offline):  # noqa: F811
    (cache.parent / "host.json").write_text(json.dumps({"nodes": [{"cores": 1, "free_gb": 8}]}))

    def plan(model):
        words = ["plan", str(model), "--hardware", "host.json"]
        return CliRunner().invoke(cli.main, words, catch_exceptions=False).output

    assert "int4 experts" in (expected := plan(f"{REPO}@v2"))
    set_offline()
    assert plan(f"{REPO}@v2") == expected
    set_offline(False)

    shutil.rmtree(cache)
    server.files["manifest.json"] = b"{}"
    assert plan(REPO) == expected
    with pytest.raises(KtError, match="is not a pack on the Hub"):
        locate(REPO)

    shutil.rmtree(cache)
    server.files = contents(tiny_pack(**MODEL))
    assert plan(REPO) == plan(tiny_pack(**MODEL)) != expected
    assert not server.downloads
    server.refusal = "GatedRepo"
    shutil.rmtree(cache)
    assert "is gated" in plan(REPO)
