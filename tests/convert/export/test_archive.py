import fcntl
import io
import os
import shutil
import subprocess
import tarfile

import pytest

from bad_files.mutations import tar_of
from convert.tools import contents
from ktconvert.export.archive import zstd
from ktconvert.export.tar import TarReader, framing
from ktconvert.output.staging import STAGING
from pack_edits import flip_byte

SHARD = "layer-001.experts-0.safetensors"


@pytest.fixture
def archived(ktconvert, pack):
    for name in ("LICENSE", "许可 协议.txt", "long" * 40):
        (pack / name).write_text("Some terms.")
    ktconvert("archive", pack, "-o", file := pack.with_name("pack.tar.zst"), "--threads", 2)
    return file


@pytest.fixture
def refused(ktconvert, big_tmp_path):
    def extract(data):
        (file := big_tmp_path / "bad.tar.zst").write_bytes(data)
        before = set(big_tmp_path.rglob("*"))
        message = ktconvert("extract", file, "-o", big_tmp_path / "out", status=1).stderr
        assert set(big_tmp_path.rglob("*")) == before
        assert "Nothing was extracted" in message and f"/{STAGING}" not in message
        return message

    return extract


def made_by_tarfile(files, *headers):
    return zstd.compress(tar_of(files, *headers))


def test_a_round_trip_is_byte_identical(ktconvert, pack, archived, big_tmp_path):
    ktconvert("extract", archived, "-o", out := big_tmp_path / "out")
    assert contents(out) == contents(pack) and all(path.is_file() for path in out.iterdir())
    ktconvert("archive", out, "-o", again := big_tmp_path / "again", "--threads", 1)
    data = archived.read_bytes()
    assert again.read_bytes() == data
    assert zstd.get_frame_size(data) == len(data) < sum(map(len, contents(pack).values()))


@pytest.mark.skipif(not shutil.which("tar"), reason="tar is not on PATH")
def test_tar_reads_it(pack, archived, big_tmp_path):
    (out := big_tmp_path / "out").mkdir()
    subprocess.run(["tar", "x"], input=zstd.decompress(archived.read_bytes()), cwd=out, check=True)
    assert contents(out) == contents(pack)


def test_a_truncated_or_altered_archive(archived, refused):
    data = archived.read_bytes()
    for length in (0, 3, 100, len(data) // 2, len(data) - 4, len(data) - 1):
        refused(data[:length])
    for place in (0, 200, len(data) // 3, len(data) // 2, len(data) - 1):
        refused(data[:place] + bytes([data[place] ^ 16]) + data[place + 1 :])
    refused(data + b"more")


def test_a_sound_stream_of_a_damaged_pack(ktconvert, pack, refused, big_tmp_path):
    files = contents(pack)
    (file := big_tmp_path / "good").write_bytes(made_by_tarfile(files))
    ktconvert("extract", file, "-o", big_tmp_path / "control")
    flip_byte(pack / SHARD)
    assert f"{SHARD} does not match" in refused(made_by_tarfile(contents(pack)))
    del files[SHARD]
    assert f"{SHARD} is missing" in refused(made_by_tarfile(files))
    assert "does not begin with" in refused(made_by_tarfile({"notes.txt": b"Hello"}))
    assert "no manifest.json" in refused(made_by_tarfile({}))


def test_only_plain_files_inside_the_folder(pack, refused, big_tmp_path):
    names = ("../../outside", str(big_tmp_path / "outside"), "a/b", "..", "config.json", STAGING)
    headers = [tarfile.TarInfo(name) for name in names]
    for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE, tarfile.FIFOTYPE):
        headers.append(link := tarfile.TarInfo("link"))
        link.type, link.linkname = kind, str(pack / "config.json")
    for header in headers:
        assert "is not a plain file" in refused(made_by_tarfile(contents(pack), header))


def test_a_file_of_over_8_gib_keeps_its_size():
    header, _ = framing("large", size := 10**10)
    assert tarfile.TarFile(fileobj=io.BytesIO(header)).next().size == size
    assert next(TarReader(io.BytesIO(header)).headers()) == ("large", size)


def test_what_could_not_be_extracted_is_not_archived(ktconvert, pack, big_tmp_path):
    (pack / "notes").touch()
    os.truncate(pack / "notes", 2 << 30)
    assert "over 1 GiB" in ktconvert("archive", pack, "-o", big_tmp_path / "a", status=1).stderr
    assert list(big_tmp_path.iterdir()) == [pack]


def test_a_damaged_pack_is_not_archived(ktconvert, pack, big_tmp_path):
    flip_byte(pack / SHARD)
    assert "checksum" in ktconvert("archive", pack, "-o", big_tmp_path / "a", status=1).stderr
    assert list(big_tmp_path.iterdir()) == [pack]


def test_nothing_is_overwritten(ktconvert, pack, archived):
    before = contents(pack), archived.read_bytes()
    assert "never overwritten" in ktconvert("archive", pack, "-o", archived, status=1).stderr
    assert "never overwritten" in ktconvert("extract", archived, "-o", pack, status=1).stderr
    assert (contents(pack), archived.read_bytes()) == before


def test_what_a_killed_run_left_is_replaced(ktconvert, pack, archived, big_tmp_path):
    (staging := big_tmp_path / "out" / STAGING).mkdir(parents=True)
    (staging / "manifest.json").write_text("{")
    ktconvert("extract", archived, "-o", staging.parent)
    assert contents(staging.parent) == contents(pack) and not staging.exists()


def test_what_a_killed_archive_left_is_replaced(ktconvert, pack, archived):
    before, command = set(pack.iterdir()), ("archive", pack, "-o", pack / "again")
    with (left := pack / f"again.{STAGING}").open("wb", buffering=0) as running:
        running.write(b"Half an archive")
        fcntl.flock(running, fcntl.LOCK_EX)
        assert "Another ktconvert" in ktconvert(*command, status=1).stderr
        assert left.read_bytes() == b"Half an archive"
    ktconvert(*command)
    assert set(pack.iterdir()) == before | {pack / "again"}
    assert (pack / "again").read_bytes() == archived.read_bytes()
