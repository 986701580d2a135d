"""Tells the control tokens that a template writes from the same text in a client's message.

The template's own are given a secret mark before it runs, and in a prompt only a marked token is
read as a token. So nothing that a client sends can become one, however the template cuts, joins or
encodes it. Nor does a template that looks for `</think>` in a message find it there.
"""

import re
import secrets
from dataclasses import dataclass
from functools import lru_cache

MARK = f"{secrets.randbits(80):025d}"  # digits pass through every filter of a template unchanged


@dataclass(frozen=True)
class Marker:
    """Marks the texts that we or the template wrote."""

    tokens: frozenset[str] = frozenset()
    assembled: frozenset[str] = frozenset()  # those written in parts, as by `<|{{ role }}|>`
    mark: str = MARK  # a field, because the helper process draws another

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
    """A pattern that takes the longest, as a tokenizer does."""
    ranked = sorted(texts, key=lambda text: (-len(text), text))
    return f"(?:{'|'.join(map(re.escape, ranked)) or '(?!)'})"
