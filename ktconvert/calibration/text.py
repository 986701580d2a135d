"""The calibration text, and its tokens."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from pydantic_core import from_json
from tokenizers import Tokenizer

from ktformats.errors import KtError
from ktformats.text import read_text

WINDOW = 512
FEWEST_TOKENS, MOST_TOKENS = 256, 1 << 16
# Where the usual data sets keep their text: plain, as instructions, or as conversations.
TEXT_KEYS = (
    *("text", "content", "value", "system", "instruction", "context", "input", "prompt"),
    *("question", "output", "completion", "response", "answer", "messages", "conversations"),
)
SPEAKER_KEYS = ("role", "from")

log = logging.getLogger(__name__)


def read_calibration_text(path: Path) -> str:
    if not path.exists() or path.is_dir() or path.suffix in (".gguf", ".safetensors"):
        raise KtError(
            f"--calibrate takes a text file, and {path} is not one. "
            "If that is the SOURCE, put it before --calibrate."
        )
    return read_corpus(path)


def read_corpus(path: Path) -> str:
    """A plain text, or the texts of a data set in JSON or JSON Lines."""
    text = read_text(path)
    is_named = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not (is_named or re.match(r'\s*(\[\s*)?\{\s*"', text)):
        return text
    texts: list[str] = []
    others = Counter[str]()  # characters, by unknown key
    for place, record in _records(text, path):
        if not (found := list(_texts(record, others))):
            raise KtError(
                f"{path} is a data set, and {place} has no text under a known key. Put it under "
                '"text" or "messages", or give a plain text.'
            )
        texts += found
    if others and max(others.values()) > sum(map(len, texts)):
        raise KtError(
            f"{path} is a data set with most of its text under the unknown key "
            f'{others.most_common(1)[0][0]!r:.40}. Put it under "text", or remove that key.'
        )
    return "\n\n".join(filter(None, texts))


def _records(text: str, path: Path) -> Iterator[tuple[str, object]]:
    try:
        whole = from_json(text)
    except ValueError as error:
        if not re.match(r'\s*[^\n]*[]}"][ \t]*\n', text):  # its first line is no record
            raise _invalid(path, str(error)) from None
    else:
        for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
            yield f"record {number}", record
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield f"line {number}", from_json(line)
        except ValueError as error:
            raise _invalid(path, str(error).replace("line 1", f"line {number}")) from None


def _texts(value: object, others: Counter[str]) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            if key.lower() in TEXT_KEYS:
                yield from _texts(item, others)
            elif key not in SPEAKER_KEYS:
                others[key] += sum(map(len, _texts(item, Counter())))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, others)


def _invalid(path: Path, cause: str) -> KtError:
    return KtError(
        f"{path} is not valid JSON or JSON Lines ({cause}). Correct it, or give a plain text that "
        "does not begin as JSON does."
    )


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
