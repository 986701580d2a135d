"""Which files and tensors a pack holds for each part. Writer and reader both derive it here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ktformats.codecs.codec import Codec
from ktformats.codecs.tiles import BLOCK, blocks, deal
from ktformats.pack.manifest import Encoding
from ktformats.parts import Part, TensorSpec
from ktformats.tensorfile import FileLayout, lay_out

Declaration = tuple[str, str, tuple[int, ...]]


@dataclass(frozen=True)
class Piece:
    """The 128 x 128 blocks of one quantized matrix that one file holds."""

    file: str
    name: str
    rows: range
    columns: range

    @property
    def codes(self) -> str:
        return f"{self.name}.codes"

    @property
    def scales(self) -> str:
        return f"{self.name}.scales"


def dense_file(part: str) -> str:
    return f"{part}.dense.safetensors"


def table_file(part: str) -> str:
    return f"{part}.table.safetensors"


def plain_file(spec: TensorSpec) -> str:
    """Of a tensor that is not quantized."""
    return (table_file if spec.storage == "mapped" else dense_file)(spec.part)


def shard_file(part: str, shard: int) -> str:
    return f"{part}.experts-{shard}.safetensors"


def pieces(spec: TensorSpec, expert: int | None, shards: int) -> list[Piece]:
    """A dense matrix is one piece. An expert's is cut along the intermediate dimension."""
    rows, columns = (range(blocks(size)) for size in spec.shape)
    if expert is None:
        return [Piece(dense_file(spec.part), spec.role, rows, columns)]
    name, by_columns = f"{expert}.{spec.role}", spec.role == "down"
    return [
        Piece(shard_file(spec.part, shard), name, *((rows, run) if by_columns else (run, columns)))
        for shard, run in enumerate(deal(len(columns if by_columns else rows), shards, expert))
        if run
    ]


def slice_bytes(up: Codec, down: Codec, width: int, hidden: int) -> int:
    """Of that much of an expert's intermediate dimension. The gate has the codec of `up`."""
    return 2 * up.size((width, hidden)) + down.size((hidden, width))


def matrices(part: Part, roles: Mapping[str, object]) -> Iterator[tuple[TensorSpec, int | None]]:
    """A part's tensors among `roles`, in stored order: the dense ones, then expert by expert."""
    specs = [spec for role, spec in part.tensors.items() if role in roles]
    yield from ((spec, None) for spec in specs if not spec.experts)
    routed = [spec for spec in specs if spec.experts]
    for expert in range(routed[0].experts if routed else 0):
        yield from ((spec, expert) for spec in routed)


def declarations(
    part: Part, encodings: Mapping[str, Encoding], shards: int
) -> dict[str, list[Declaration]]:
    """The name, type and shape of every tensor, by file."""
    files: dict[str, list[Declaration]] = {dense_file(part.name): []} if encodings else {}
    for spec, expert in matrices(part, encodings):
        codec = encodings[spec.role].codec
        if not codec.quantized:
            listed = files.setdefault(plain_file(spec), [])
            listed.append((spec.role, codec.name.upper(), spec.shape))
            continue
        for piece in pieces(spec, expert, shards):
            rows = len(piece.rows) * BLOCK
            shape = codec.codes_shape(rows, len(piece.columns) * BLOCK)
            listed = files.setdefault(piece.file, [])
            listed += [(piece.codes, "U8", shape), (piece.scales, "F32", (rows,))]
    return files


def part_files(part: Part, encodings: Mapping[str, Encoding], shards: int) -> dict[str, FileLayout]:
    return {name: lay_out(listed) for name, listed in declarations(part, encodings, shards).items()}
