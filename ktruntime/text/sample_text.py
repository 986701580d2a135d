"""Real text to measure with. Unlike random ids, it routes tokens as real work does."""

import logging
import random
from pydoc_data.topics import topics

from ktformats.pack.reader import TOKENIZER, Pack
from ktruntime.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MOST_CHARACTERS_PER_TOKEN = 16


def sample_ids(pack: Pack, count: int, text: str | None = None) -> list[int]:
    """Up to `count` tokens of `text`, or exactly that many of the Python language reference."""
    if text is None and TOKENIZER not in pack.manifest.files:
        log.warning("The pack has no tokenizer, so random tokens stand in for text.")
        return random.Random(0).choices(range(pack.architecture.vocab), k=count)
    chosen = "\n".join(topics[name] for name in sorted(topics)) if text is None else text
    ids = Tokenizer(pack).encode(chosen[: count * MOST_CHARACTERS_PER_TOKEN], True)
    ids = [token for token in ids if token < pack.architecture.vocab]
    if text is None:
        ids *= -(-count // len(ids))
    return ids[:count]
