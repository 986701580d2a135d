"""The three matrices of a layer's experts, and how a run of their blocks is read from a pack."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from ktformats.blocks.dense import PROJECTIONS, SWIGLU, Activation, Dense
from ktformats.blocks.moe import Moe
from ktformats.codecs.tiles import BLOCK, PANEL, blocks
from ktformats.pack.layout import Piece, pieces, slice_bytes
from ktformats.pack.reader import Pack
from ktformats.parts import Part, TensorSpec
from ktruntime.backends.loader import PackReader, Sink, copy_rows


class Slice(NamedTuple):
    """Where a run of one expert's blocks goes: arrays in RAM, or tensors on a GPU."""

    up_codes: Any  # [2, panels, ...]: the gate's, then the others
    up_scales: Any  # [2, rows]
    down_codes: Any  # [panels, bytes]
    down_scales: Any


class Transfer(NamedTuple):
    """A stored tensor's `columns` fill the target, from its row `origin` on."""

    file: str
    name: str
    target: Any
    origin: int = 0  # negative if it begins within the target
    columns: slice = slice(None)  # in bytes


class Projections(NamedTuple):
    """Of routed experts, or of a quantized MLP, which counts as one expert."""

    gate: TensorSpec
    up: TensorSpec
    down: TensorSpec
    activation: Activation = SWIGLU
    biases: tuple[TensorSpec, ...] = ()  # of all three, or none

    @classmethod
    def of(cls, part: Part, prefix: str = "") -> "Projections":
        """`prefix` is that of an MLP's roles."""
        gate, up, down = (part.tensors[prefix + role] for role in PROJECTIONS)
        if not part.layer:
            return cls(gate, up, down)
        moe = cast(Moe, part.layer.ffn)
        if prefix:
            mlp = cast(Dense, moe.shared if prefix == "shared_" else part.layer.ffn)
            return cls(gate, up, down, mlp.activation)
        biases = tuple(part.tensors[f"{role}_bias"] for role in PROJECTIONS if moe.biases)
        return cls(gate, up, down, moe.activation, biases)

    @property
    def experts(self) -> int:
        return self.down.experts or 1

    def held_blocks(self, expert: int) -> range:
        """This rank's run of the intermediate dimension."""
        if self.down.experts:
            return self.down.held_blocks(expert)
        return range(self.down.held[1].start // BLOCK, blocks(self.down.held[1].stop))

    @property
    def most_held_blocks(self) -> int:
        return self.down.most_held_blocks if self.down.experts else len(self.held_blocks(0))

    def size(self, pack: Pack, count: int) -> int:
        """The bytes of a slice of so many blocks."""
        up, down = pack.codec(self.up), pack.codec(self.down)
        return slice_bytes(up, down, count * BLOCK, self.down.shape[0])

    def allocate(self, pack: Pack, array: Callable[..., np.ndarray], count: int) -> Slice:
        """For so many blocks. `array` is an arena's, or its like."""
        hidden, panels = blocks(self.down.shape[0]), BLOCK // PANEL
        return Slice(
            array((2, count * panels, hidden, pack.codec(self.up).unit)),
            array((2, count * BLOCK), np.float32),
            array((hidden * panels, count * pack.codec(self.down).unit)),
            array((hidden * BLOCK,), np.float32),
        )

    def request(
        self,
        reader: PackReader,
        expert: int,
        run: range,
        target: Slice,
        copy: Callable[..., Sink] = copy_rows,
    ) -> None:
        """`copy` is `copy_rows`, or its like for the kind of target."""
        for file, name, *where in self.transfers(reader.pack, expert, run, target):
            reader.request(self.down.part, file, name, copy(*where))

    def transfers(self, pack: Pack, expert: int, run: range, target: Slice) -> Iterator[Transfer]:
        def stored(spec: TensorSpec) -> list[Piece]:
            return pieces(spec, expert if spec.experts else None, pack.manifest.shards)

        unit = pack.codec(self.down).unit
        for half, spec in enumerate((self.gate, self.up)):
            for piece in stored(spec):
                if piece.rows.start < run.stop and run.start < piece.rows.stop:
                    skip = BLOCK * (run.start - piece.rows.start)
                    yield Transfer(piece.file, piece.codes, target.up_codes[half], skip // PANEL)
                    yield Transfer(piece.file, piece.scales, target.up_scales[half], skip)
        for piece in stored(self.down):
            low, high = max(run.start, piece.columns.start), min(run.stop, piece.columns.stop)
            if low < high:
                codes = target.down_codes[:, (low - run.start) * unit : (high - run.start) * unit]
                source = slice(*((end - piece.columns.start) * unit for end in (low, high)))
                yield Transfer(piece.file, piece.codes, codes, 0, source)
                if low == run.start:
                    yield Transfer(piece.file, piece.scales, target.down_scales)
