import ctypes
import errno
import multiprocessing
import os
import pwd
import re
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

from ktkernels.compiler import native
from ktkernels.compiler.disk_cache import DiskCache
from ktkernels.compiler.pointers import Longs


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The user's cache folder and the folder for temporary files."""
    home, temporary = tmp_path / "cache", tmp_path / "tmp"
    temporary.mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    return home, temporary / f"ktpack-{os.geteuid()}"


def is_kept(cache):
    assert cache.get("kernel", lambda: b"first") == b"first"
    return cache.get("kernel", lambda: b"second") == b"first"


def test_a_later_run_finds_it_in_the_user_s_cache(places, caplog):
    assert is_kept(DiskCache("kernels"))
    assert DiskCache("kernels").get("kernel", lambda: b"later") == b"first"
    assert (places[0] / "ktpack/kernels/kernel").is_file() and not caplog.records


def answer(out: Longs) -> None:
    out[0] = 42


def test_a_damaged_object_file_is_compiled_again(places, monkeypatch):
    def run():
        out = ctypes.c_int64()
        kernel = native.Kernel(answer)
        kernel(ctypes.addressof(out))
        return out.value

    cache = DiskCache("kernels")
    monkeypatch.setattr(native, "kernel_cache", lambda: cache)
    assert run() == 42
    (path,) = cache.folder.iterdir()
    good = path.read_bytes()
    for damaged in (b"", good[:20], good[:-1], good[:100] + bytes([good[100] ^ 1]) + good[101:]):
        path.write_bytes(damaged)
        assert run() == 42 and path.read_bytes() != damaged
    monkeypatch.setattr(native.Kernel, "_module", None)  # the control: an intact one is used
    assert run() == 42


def test_the_key_covers_every_file_whose_constants_are_compiled_in():
    sources = native.compiled_sources()
    own = "".join(path.read_text() for path in sources if "ktkernels" in path.parts)
    imported = set(re.findall(r"from (ktformats\.\S+) import", own)) - {"ktformats.errors"}
    files = {Path(import_module(name).__file__) for name in imported - {"ktformats.blocks"}}
    assert len(files) > 3 and files <= set(sources)


def unknown_user(uid):
    raise KeyError(uid)


@pytest.mark.parametrize("fault", ["in the way", "read-only", "open to all", "no home"])
def test_an_unusable_cache_falls_back_to_a_private_folder(places, monkeypatch, caplog, fault):
    home, temporary = places
    monkeypatch.chdir(home.parent)
    if fault == "in the way":
        home.touch()
    elif fault == "read-only":  # permissions would not stop root
        monkeypatch.setattr(os, "access", lambda path, _: home not in path.parents)
    elif fault == "open to all":
        DiskCache("kernels").folder.chmod(0o777)
    else:
        monkeypatch.delenv("XDG_CACHE_HOME")
        monkeypatch.delenv("HOME", raising=False)
        monkeypatch.setattr(pwd, "getpwuid", unknown_user)
    assert is_kept(DiskCache("kernels")) and (temporary / "kernels/kernel").is_file()
    assert temporary.stat().st_mode & 0o777 == 0o700 and not Path("~").exists()
    (message,) = caplog.messages
    assert "XDG_CACHE_HOME" in message and str(temporary) in message


def no_temporary_folder():
    raise FileNotFoundError(errno.ENOENT, "No usable temporary directory found")


@pytest.mark.parametrize("fault", ["someone else's", "open to all", "a link", "none"])
def test_without_a_safe_folder_nothing_is_kept_or_read(places, monkeypatch, caplog, fault):
    home, temporary = places
    home.touch()
    assert DiskCache("kernels").get("kernel", lambda: b"planted") == b"planted"
    caplog.clear()
    if fault == "someone else's":
        other = os.geteuid() + 1
        temporary.rename(temporary.with_name(f"ktpack-{other}"))
        monkeypatch.setattr(os, "geteuid", lambda: other)
    elif fault == "open to all":
        temporary.chmod(0o777)
    elif fault == "a link":
        temporary.symlink_to(temporary.rename(temporary.with_name("elsewhere")))
    else:
        monkeypatch.setattr(tempfile, "gettempdir", no_temporary_folder)
    assert not is_kept(DiskCache("kernels"))
    (message,) = caplog.messages
    assert "XDG_CACHE_HOME" in message and "compiled at every start" in message


def test_a_failed_write_is_reported_once_and_leaves_nothing(places, caplog):
    cache = DiskCache("kernels")
    for name in ("one", "two"):
        (cache.folder / name).mkdir()
        assert cache.get(name, lambda: b"made") == b"made"
    assert len(caplog.messages) == 1
    assert sorted(path.name for path in cache.folder.iterdir()) == ["one", "two"]


def race(start, byte):
    cache = DiskCache("kernels")

    def build():
        start.wait(60)  # both have found nothing, and now write together
        return byte * (1 << 20)

    for index in range(10):
        assert cache.get(str(index), build) == byte * (1 << 20)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_may_build_the_same_file_at_once(places):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(2)
    processes = [context.Process(target=race, args=(start, byte)) for byte in (b"a", b"b")]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    cache = DiskCache("kernels")
    assert len(list(cache.folder.iterdir())) == 10
    for index in range(10):
        assert cache.get(str(index), bytes) in (b"a" * (1 << 20), b"b" * (1 << 20))
