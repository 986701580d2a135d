"""Tables that a checkpoint stores twice. Only their weights tell whether they are copies."""

from concurrent.futures import Executor
from dataclasses import replace

import torch

from ktconvert.mapping.keymap import KeyMap, MappedPart, untied_parts
from ktformats.parts import MTP_FALLBACKS, TensorSpec, row_runs

RUN_WEIGHTS = 1 << 21


def without_copies(mapped: MappedPart, keymap: KeyMap, pool: Executor) -> MappedPart:
    """Drops an MTP layer's embedding and head where they repeat the model's."""

    def is_copy(spec: TensorSpec) -> bool:
        table, source = keymap.shared_table(spec)

        def same(rows: slice) -> bool:
            return torch.equal(mapped.source.read(spec, None, rows), source.read(table, None, rows))

        return all(pool.map(same, row_runs(spec, 4 * RUN_WEIGHTS)))

    tensors = mapped.part.tensors.items()
    kept = {role: spec for role, spec in tensors if role not in MTP_FALLBACKS or not is_copy(spec)}
    return replace(mapped, part=replace(mapped.part, tensors=kept))


def tied_head_fault(keymap: KeyMap) -> str | None:
    """transformers uses a stored head that is no copy, even though the config ties it."""
    if not keymap.architecture.tied_head:
        return None
    first, last = untied_parts(keymap.architecture)
    source, table, head = keymap.source, first.tensors["embedding"], last.tensors["head"]
    stored = source.expected(head)
    if stored.keys().isdisjoint(source.found):
        return None
    if stored.items() <= source.found.items() and all(
        torch.equal(source.read(head, None, rows), source.read(table, None, rows))
        for rows in row_runs(head, RUN_WEIGHTS)
    ):
        return None
    return (
        f"{head.name} in {source.origin.name} differs from the embedding, although the config ties "
        "the two. To convert with that head, set tie_word_embeddings to false in the config.json "
        "of a local copy; to use the embedding, remove the tensor."
    )
