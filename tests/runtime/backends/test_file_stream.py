import os
import random
from contextlib import closing

import pytest
import xxhash

from ktformats.errors import KtError
from ktruntime.backends.file_stream import FileStream

DATA = random.Random(0).randbytes(20_000_003)


@pytest.mark.parametrize("hashed", [True, False])
@pytest.mark.parametrize("mode", ["cached", "direct", "no direct reads"])
def test_any_cuts_give_the_file_s_bytes(tmp_path, monkeypatch, mode, hashed):
    (path := tmp_path / "file").write_bytes(DATA)
    if mode == "no direct reads":
        monkeypatch.setattr(os, "O_DIRECT", os.O_DIRECTORY)  # opening then fails
    rng, at = random.Random(1), 0
    with closing(FileStream(path, len(DATA), hashed, mode == "cached")) as stream:
        while at < len(DATA):
            count = min(rng.choice([1, 4096, 70_001, 1_000_000, 9_000_000]), len(DATA) - at)
            if rng.random() < 0.3:
                stream.skip_to(at + count)
            else:
                assert stream.take(count).tobytes() == DATA[at : at + count]
            at += count
    assert not hashed or stream.digest.hexdigest() == xxhash.xxh3_128_hexdigest(DATA)


@pytest.mark.parametrize("keep_cached", [True, False])
def test_a_file_that_shrinks_meanwhile(tmp_path, keep_cached):
    (path := tmp_path / "file").write_bytes(DATA[:8192])
    with (
        closing(FileStream(path, 9999, True, keep_cached)) as stream,
        pytest.raises(KtError, match="ends at byte 8,192"),
    ):
        stream.take(9999)
