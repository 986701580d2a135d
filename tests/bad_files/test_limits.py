"""What exceeds a limit of docs/limits.md is refused, in a process with little memory and time."""

import base64
import json
import multiprocessing
import os
import resource
import shutil
import struct
import tarfile

import pytest

import tiny
from bad_files.mutations import tar_of
from bad_files.targets import INDEX, PACK, SHARD, SMALL, cap_memory, write_sparse, write_zeros
from ktconvert.export.archive import zstd
from ktformats.pack.manifest import describe_file

MEMORY, CPU_SECONDS = 400 << 20, 20
HUGE = 1 << 33


def capped(function):
    """Its result, from a child process."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def child():
        cap_memory(MEMORY)
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        results.put(function())

    process = context.Process(target=child)
    process.start()
    process.join()
    if process.exitcode:
        raise ChildProcessError(process.exitcode)
    return results.get()


@pytest.fixture
def refusal(ktconvert):
    """A long message is a fault too."""

    def run(*arguments):
        message = capped(lambda: ktconvert(*arguments, status=1).stderr[:5000])
        assert len(message) < 5000
        return message

    return run


@pytest.fixture
def source(big_tmp_path):
    return write_zeros(big_tmp_path / "source", tiny.config("qwen3_moe", **SMALL))


@pytest.fixture
def converting(refusal, source, output):
    return lambda: refusal(source, "-o", output, "--to", "amxint4")


def edit_json(path, change):
    change(values := json.loads(path.read_text()))
    path.write_text(json.dumps(values))


def test_the_cap_allows_a_sound_checkpoint_and_no_large_allocation(ktconvert, source):
    expected = ktconvert("inspect", source).stdout  # which also imports what the children need
    assert capped(lambda: ktconvert("inspect", source).stdout) == expected
    with pytest.raises(ChildProcessError):
        capped(lambda: len(bytes(2 * MEMORY)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({"num_experts": 10**9}, "from 1 to 4096"),
        ({"vocab_size": 10**9}, "from 1 to 4194304"),
        ({"hidden_size": 10**9}, "from 1 to 65536"),
        ({"max_position_embeddings": 10**400}, "from 1 to 16777216"),
        ({"rms_norm_eps": float("nan")}, "must be a number from 1e-15 to 1e+15, not nan"),
        ({"num_hidden_layers": 1024, "num_experts": 4096}, "262144 experts in all"),
        ({"num_hidden_layers": 64, "num_experts": 4096}, "18 tensors, and its config implies 2"),
        ({"mlp_only_layers": [-1] * 10**5}, "at most 1040 items"),
        ({"quantization_config": {"weight_block_size": [2**70] * 2}}, "from 1 to 65536"),
        ({"hidden_act": "x" * 10**6}, "only 'silu'"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_config(source, converting, changes, message):
    edit_json(source / "config.json", lambda values: values.update(changes))
    assert message in converting()


@pytest.mark.parametrize(
    "text", ["[" * 10**6, '{"a": ' + "9" * 10**6 + "}", r'{"chat_template": "\ud800"}'], ids=len
)
def test_json_that_nests_deeply_or_holds_what_cannot_be_written(source, converting, text):
    (source / "tokenizer_config.json").write_text(text)
    assert "tokenizer_config.json is not valid JSON" in converting()


@pytest.mark.parametrize(
    ("name", "mebibytes"),
    [("config.json", 16), ("chat_template.jinja", 16), ("tokenizer.json", 128), (INDEX, 128)],
)
def test_a_text_file(source, converting, name, mebibytes):
    write_sparse(source / name, b"{", HUGE)
    assert (
        f"{name} has {HUGE:,} bytes, and such a file may have {mebibytes << 20:,}" in converting()
    )


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("a", [10**4000] * 1000, "entry for a is malformed"),
        ("a", [1 << 40], "its header says 1,099,511,627,"),
        ("a" * 10**6, [1 << 40], "name has 1,000,000 characters"),
    ],
    ids=["axes", "size", "name"],
)
def test_a_safetensors_entry(source, converting, name, shape, message):
    text = json.dumps({name: {"dtype": "U8", "shape": shape, "data_offsets": [0, 1 << 40]}})
    (source / SHARD).write_bytes(struct.pack("<Q", len(text)) + text.encode())
    assert message in converting()


def test_a_safetensors_header(source, converting):
    write_sparse(source / SHARD, struct.pack("<Q", HUGE // 2), HUGE)
    assert "does not start with a safetensors header" in converting()


def test_a_token_id(source, converting):
    edit_json(source / "tokenizer.json", lambda t: t["model"]["vocab"].update(far=2**32 - 1))
    assert "token id 4,294,967,295" in converting()


def test_a_tokenizer_that_makes_its_library_panic(source, converting):
    normalizer = {"type": "Precompiled", "precompiled_charsmap": ""}
    edit_json(source / "tokenizer.json", lambda values: values.update(normalizer=normalizer))
    assert "not a valid tokenizer" in converting()


def test_a_token_whose_merges_would_take_for_ever(source, converting):
    (source / "tokenizer.json").unlink()
    tokens = [*(bytes([byte]) for byte in range(256)), b"a" * 10**6]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (source / "tiktoken.model").write_bytes(b"".join(lines))
    assert "tokens are too long" in converting()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (struct.pack("<QQ", 2**20 + 1, 0), "list of 1,048,577 entries"),
        (struct.pack("<QQ", 0, 2**16 + 1), "list of 65,537 entries"),
        (struct.pack("<QQQ", 0, 1, HUGE // 2), "impossible length"),
        (struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 2**22 + 1), "list of 4,194,305 entries"),
        (struct.pack("<QQ", 2**20, 0) + bytes(48) + b"\xff" * 8, "lists a tensor twice"),
    ],
    ids=["tensors", "keys", "string", "list", "zeros"],
)
def test_a_gguf_header(refusal, big_tmp_path, fields, message):
    write_sparse(path := big_tmp_path / "m.gguf", b"GGUF\3\0\0\0" + fields, HUGE)
    assert message in refusal("inspect", path)


@pytest.fixture
def pack(big_tmp_path):
    return shutil.copytree(PACK, big_tmp_path / "stored")


def test_a_manifest(refusal, pack):
    edit_json(pack / "manifest.json", lambda values: values.update(parts=values["parts"] * 300))
    assert "at most 1042 items" in refusal("inspect", pack)
    os.truncate(pack / "manifest.json", HUGE)
    assert "may have 16,777,216" in refusal("inspect", pack)


def test_a_pack_whose_config_claims_more_than_it_holds(refusal, pack):
    claims = {"n_routed_experts": 4096, "moe_intermediate_size": 65536}
    edit_json(pack / "config.json", lambda values: values.update(claims))
    record = {"config.json": describe_file(pack / "config.json").model_dump()}
    edit_json(pack / "manifest.json", lambda values: values["files"].update(record))
    assert "layer-000 cannot hold what config.json implies" in refusal("inspect", pack)


def member(name, size=0, kind=tarfile.REGTYPE):
    header = tarfile.TarInfo(name)
    header.size, header.type = size, kind
    return header.tobuf(tarfile.GNU_FORMAT)


def after_manifest(rest, config_size=None):
    values = json.loads((PACK / "manifest.json").read_text())
    if config_size:
        values["files"]["config.json"]["size"] = config_size
    text = json.dumps(values).encode()
    return tar_of({"manifest.json": text})[: 512 + len(text) + -len(text) % 512] + rest


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (member("manifest.json", HUGE), "may have 16,777,216"),
        (member("pax", HUGE, tarfile.XHDTYPE), "not a plain file"),
        (member("pax", 0, tarfile.XHDTYPE) * 2000, "not a plain file"),
        (member("long", HUGE, tarfile.GNUTYPE_LONGNAME), "not a plain file"),
        (after_manifest(member("holes", 0, tarfile.GNUTYPE_SPARSE)), "not a plain file"),
        (after_manifest(member("backwards", -512)), "not a plain file"),
        (after_manifest(member("config.json", HUGE)), "instead of 777"),
        (after_manifest(member("config.json", HUGE), HUGE), "far too small"),
        (after_manifest(member("notes", HUGE)), "over 1 GiB"),
        (after_manifest(b"".join(member(f"n{n}") for n in range(1001))), "over 1,000 files"),
        (after_manifest(b""), "something follows its end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_that_ends_in_8_gib_of_zeros(refusal, big_tmp_path, output, start, message):
    zeros = zstd.compress(bytes(1 << 23)) * (HUGE >> 23)
    (path := big_tmp_path / "bomb").write_bytes(zstd.compress(start) + zeros)
    assert message in refusal("extract", path, "-o", output)
    assert not output.exists()
