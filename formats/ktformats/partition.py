"""Which parts of a model one rank holds, and which run of each tensor."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ktformats.architecture import Architecture, Gqa
from ktformats.codecs.tiles import BLOCK, blocks, deal
from ktformats.errors import KtError
from ktformats.parts import Part, TensorSpec

# Token ids become vectors on one rank, and a bias must enter the ranks' sum once.
FIRST_RANK_ROLES = (
    *("embedding", "mtp_embedding", "mtp_embedding_norm", "mtp_hidden_norm", "mtp_merge"),
    "o_bias",
)


@dataclass(frozen=True)
class Partition:
    """One of the `size` ranks that split the layers of one of the `stages`.

    The first stage also has the embedding, the head and the MTP layers, so that only hidden
    states travel between stages. Its first rank leads.
    """

    rank: int = 0
    size: int = 1
    stage: int = 0
    stages: int = 1
    layers: range | None = None  # None for all

    @property
    def leads(self) -> bool:
        return self.rank == self.stage == 0

    def parts(self, model: Architecture, parts: Iterable[Part]) -> list[Part]:
        windows, held = self._windows(model), []
        for part in filter(self._has, parts):
            tensors = {
                role: self._narrowed(spec, windows.get(role))
                for role, spec in part.tensors.items()
                if self.rank == 0 or role not in FIRST_RANK_ROLES
            }
            held += [replace(part, tensors=tensors)] if tensors else []
        return held

    def run(self, length: int) -> range:
        """Whole blocks, unless there are too few. Then some ranks load the same block."""
        if blocks(length) < self.size:
            return deal(length, self.size)[self.rank]
        own = deal(blocks(length), self.size)[self.rank]
        return range(BLOCK * own.start, min(BLOCK * own.stop, length))

    def heads(self, model: Architecture) -> tuple[range, range]:
        """Query heads, and the key heads that they read, which several ranks may have."""
        attention = model.attention
        if self.size > attention.heads:
            raise KtError(
                f"This model has {attention.heads} attention heads, so --tensor-parallel-size "
                f"can be at most {attention.heads}."
            )
        key_heads = attention.kv_heads if isinstance(attention, Gqa) else 1
        group = attention.heads // key_heads
        if self.size <= key_heads:
            keys = deal(key_heads, self.size)[self.rank]
            return _scaled(keys, group), keys
        key, ranks = next(
            pair for pair in enumerate(deal(self.size, key_heads)) if self.rank in pair[1]
        )
        own = deal(group, len(ranks))[self.rank - ranks.start]
        return range(key * group + own.start, key * group + own.stop), range(key, key + 1)

    def _has(self, part: Part) -> bool:
        if part.kind == "layer":
            return self.layers is None or part.index in self.layers
        return self.stage == 0

    def _narrowed(self, spec: TensorSpec, cut: tuple[int, range] | None) -> TensorSpec:
        if spec.experts:
            return replace(spec, taker=(self.rank, self.size))
        if cut is None or self.size == 1:
            return spec
        axis, run = cut
        return replace(spec, window=(*spec.held[:axis], run, *spec.held[axis + 1 :]))

    def _windows(self, model: Architecture) -> dict[str, tuple[int, range]]:
        """By role, the axis that is cut and this rank's run. A cut of columns needs a sum."""
        attention, (queries, keys) = model.attention, self.heads(model)
        rows = dict.fromkeys(("head", "mtp_head"), self.run(model.vocab))
        columns = {}
        for prefix, width in {"mlp": model.dense_width, "shared": model.shared_width}.items():
            run = self.run(width)
            rows[f"{prefix}_gate"] = rows[f"{prefix}_up"] = columns[f"{prefix}_down"] = run
        if isinstance(attention, Gqa):
            for role, heads in {"q": queries, "k": keys, "v": keys}.items():
                rows[role] = rows[f"{role}_bias"] = _scaled(heads, attention.head_dim)
                if attention.qk_norm == "all heads":
                    rows[f"{role}_norm"] = rows[role]
            columns["o"] = rows["q"]
        else:
            rows["q_b"] = _scaled(queries, attention.nope_dim + attention.rope.dim)
            rows["kv_b"] = _scaled(queries, attention.nope_dim + attention.value_dim)
            columns["o"] = _scaled(queries, attention.value_dim)
        cuts = enumerate((rows, columns))
        return {role: (axis, run) for axis, runs in cuts for role, run in runs.items()}


def _scaled(run: range, factor: int) -> range:
    return range(run.start * factor, run.stop * factor)
