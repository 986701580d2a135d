"""Keeps clients from injecting control tokens, such as `<|im_end|>`, into a prompt.

The tokens in a template's source get a secret prefix before it runs, and the prompt is tokenized
so that only a token with that prefix counts. The same text in a message stays text, however the
template cuts, concatenates or encodes it. Nor does a template find `</think>` in a message.
"""

import re
import secrets
from dataclasses import dataclass
from functools import lru_cache

THINK, END_THINK = "<think>", "</think>"
MARK = f"{secrets.randbits(80):025d}"  # digits pass through every filter of a template unchanged


@dataclass(frozen=True)
class ControlTokens:
    """Puts the prefix on the control tokens of trusted text."""

    tokens: frozenset[str] = frozenset()
    assembled: frozenset[str] = frozenset()  # those written in parts, as by `<|{{ role }}|>`
    mark: str = MARK  # a field, because the sandbox process has another MARK

    def marked(self, text: str) -> str:
        starts = frozenset(one[:end] for one in self.assembled for end in range(1, len(one)))
        pattern = rf"{any_of(self.tokens)}|{any_of(starts)}\Z"
        return re.sub(pattern, lambda found: self.mark + found[0], text)

    def plain(self, text: str) -> str:
        return text.replace(self.mark, "")

    def unmarked_tokens(self, text: str) -> frozenset[str]:
        found = re.findall(f"({self.mark})?({any_of(self.tokens)})", text)
        return frozenset(token for mark, token in found if not mark)


@lru_cache(16)
def any_of(texts: frozenset[str]) -> str:
    """A regex that matches any of the texts, and prefers the longest, as a tokenizer does."""
    ranked = sorted(texts, key=lambda text: (-len(text), text))
    return f"(?:{'|'.join(map(re.escape, ranked)) or '(?!)'})"
