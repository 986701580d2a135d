"""Holds an answer to a grammar, with llguidance."""

from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from ktformats.errors import KtError

# The `n` answers of a request have one grammar, which may take seconds to compile.
_in_use: "WeakValueDictionary[tuple[LLTokenizer, str], Constraint]" = WeakValueDictionary()


class SchemaError(KtError):
    """The answer has reached a part of its schema that cannot be followed."""


class Constraint:
    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        earlier = _in_use.get((vocabulary, grammar))
        self._start: LLMatcher = (
            earlier._start if earlier else LLMatcher(vocabulary, grammar, log_level=0)
        )
        self._matcher = self._start.deep_copy()
        _in_use[vocabulary, grammar] = self

    def masked(self, logits: np.ndarray) -> np.ndarray:
        """The logits, with minus infinity for every token that may not come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        if not allowed.any():
            raise SchemaError("The model has no token to follow the schema with. Simplify it.")
        return np.where(allowed, logits, -np.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = self._matcher.get_error().splitlines()[0]
            problem = problem.replace("NoExtensionBias", "no value fits it here")
            raise SchemaError(f"The answer could not follow the schema ({problem}). Simplify it.")
