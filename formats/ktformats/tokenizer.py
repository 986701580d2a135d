"""Parses tokenizer.json."""

from tokenizers import Tokenizer

from ktformats.errors import KtError
from ktformats.limits import LARGEST_VOCAB


def parse_tokenizer(text: str, name: object) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(text)
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # a panic in the library is not an Exception
        raise _invalid(name, str(error)) from None
    # The library and the grammar engine both make tables as long as the highest id.
    if (highest := max(tokenizer.get_vocab().values(), default=0)) >= LARGEST_VOCAB:
        raise _invalid(name, f"it has the token id {highest:,}; ids end at {LARGEST_VOCAB - 1:,}")
    return tokenizer


def _invalid(name: object, problem: str) -> KtError:
    return KtError(f"{name} is not a valid tokenizer ({problem:.200}). Restore the original file.")
