"""The calibration text, and its tokens."""

import logging
from itertools import pairwise
from pathlib import Path

from tokenizers import Tokenizer

from ktformats.errors import KtError
from ktformats.text import read_text

WINDOW = 512
FEWEST_TOKENS, MOST_TOKENS = 256, 1 << 16

log = logging.getLogger(__name__)


def read_calibration_text(path: Path) -> str:
    if not path.exists() or path.is_dir() or path.suffix in (".gguf", ".safetensors"):
        raise KtError(
            f"--calibrate takes a text file, and {path} is not one. "
            "If that is the SOURCE, put it before --calibrate."
        )
    return read_text(path)


def token_windows(text: str, tokenizer_json: bytes, vocab: int) -> list[list[int]]:
    """Sequences of about equal length, each beginning as the tokenizer begins a text."""
    tokenizer = Tokenizer.from_str(tokenizer_json.decode())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    head = text[: 16 * MOST_TOKENS]
    ids, opening = tokenizer.encode(head, add_special_tokens=False).ids, tokenizer.encode("").ids
    if len(ids) < FEWEST_TOKENS:
        raise KtError(
            f"The calibration text has {len(ids)} tokens, and needs {FEWEST_TOKENS} or more. "
            "Give a longer one, or --calibrate alone for the built-in text."
        )
    if (highest := max(opening + ids)) >= vocab:
        raise KtError(
            f"The tokenizer gives token id {highest}, and the model has {vocab} tokens. "
            "Check that tokenizer.json belongs to this checkpoint."
        )
    if len(ids) > MOST_TOKENS or head != text:
        ids = ids[:MOST_TOKENS]
        log.warning("Only the first %d tokens of the calibration text are used.", len(ids))
    count = -(-len(ids) // WINDOW)
    cuts = [len(ids) * n // count for n in range(count + 1)]
    return [opening + ids[start:stop] for start, stop in pairwise(cuts)]
