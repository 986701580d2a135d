"""Tables that a checkpoint stores twice. Only their weights tell whether they are copies."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

from ktconvert.mapping.keymap import KeyMap, MappedPart, untied_parts
from ktformats.parts import MTP_FALLBACKS, TensorSpec, Weights, row_runs

RUN = 1 << 22  # weights


def without_copies(mapped: MappedPart, keymap: KeyMap, pool: Executor) -> MappedPart:
    """Drops an MTP layer's embedding and head where they repeat the model's."""
    kept = dict(mapped.part.tensors)
    for role in kept.keys() & MTP_FALLBACKS.keys():
        spec, (table, source) = kept[role], keymap.shared_table(kept[role])
        if all(pool.map(partial(_equal, mapped.source, spec, source, table), row_runs(spec, RUN))):
            del kept[role]
    return replace(mapped, part=replace(mapped.part, tensors=kept))


def _equal(one: Weights, spec: TensorSpec, other: Weights, table: TensorSpec, rows: slice) -> bool:
    return one.read(spec, None, rows).equal(other.read(table, None, rows))


def tied_head_fault(keymap: KeyMap) -> str | None:
    """transformers uses a stored head that is no copy, even though the config ties it."""
    if not keymap.architecture.tied_head:
        return None
    first, last = untied_parts(keymap.architecture)
    source, table, head = keymap.source, first.tensors["embedding"], last.tensors["head"]
    stored = source.expected(head)
    if stored.keys().isdisjoint(source.found):
        return None
    same = (_equal(source, head, source, table, rows) for rows in row_runs(head, RUN))
    if stored.items() <= source.found.items() and all(same):
        return None
    return (
        f"{head.name} in {source.origin.name} differs from the embedding, although the config ties "
        "the two. To convert with that head, set tie_word_embeddings to false in the config.json "
        "of a local copy; to use the embedding, remove the tensor."
    )
