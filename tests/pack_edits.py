"""Damages a copy of a pack in ways that its checksums do not show."""

import json

from ktformats.pack.manifest import describe_file
from ktformats.tensorfile import read_header


def edit_manifest(folder, change=None, **fields):
    """Leaves it without a checksum, as the first packs are."""
    manifest = json.loads((folder / "manifest.json").read_text()) | fields
    manifest.pop("checksum", None)
    if change:
        change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def record_file(path):
    record = {path.name: describe_file(path).model_dump()}
    edit_manifest(path.parent, lambda manifest: manifest["files"].update(record))


def read_tensor(path, name):
    entry = read_header(path)[name]
    with path.open("rb") as file:
        file.seek(entry.offset)
        return file.read(entry.size)


def write_tensor(path, name, data):
    entry = read_header(path)[name]
    assert len(data) == entry.size
    with path.open("r+b") as file:
        file.seek(entry.offset)
        file.write(data)
    record_file(path)


def exchange(path, first, second):
    """Swaps the tensors whose names differ only in these beginnings."""
    for name in [name for name in read_header(path) if name.startswith(first)]:
        other = second + name.removeprefix(first)
        one, two = read_tensor(path, name), read_tensor(path, other)
        write_tensor(path, name, two)
        write_tensor(path, other, one)


def flip_byte(path, offset=-100):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
