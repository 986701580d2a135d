"""Typed access to GGUF metadata."""

from typing import Any, TypeVar

import numpy as np

from ktformats.errors import KtError

Value = TypeVar("Value", int, float, bool, str)
ADVICE = "Use a file from a current llama.cpp converter, or the original checkpoint."


class Metadata:
    """The keys under one prefix. It remembers which were asked for."""

    def __init__(self, values: dict[str, Any], name: object, prefix: str = "") -> None:
        self.values, self.name, self.prefix = values, name, prefix
        self.asked: set[str] = set()

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self.values, self.name, f"{self.prefix}{prefix}.")

    def error(self, problem: str) -> KtError:
        return KtError(f"{self.name}: {problem}. {ADVICE}")

    def _raw(self, key: str) -> Any:
        self.asked.add(self.prefix + key)
        return self.values.get(self.prefix + key)

    def find(self, key: str, kind: type[Value]) -> Value | None:
        if (value := self._raw(key)) is None:
            return None
        if kind is float and type(value) in (int, float):
            if not abs(value) < 1e38:
                raise self.error(f"{self.prefix}{key} is {value}")
            value = float(str(np.float32(value)))  # 1e-06 again, not 9.999999974752427e-07
        if type(value) is not kind:
            raise self.error(f"{self.prefix}{key} should be one {kind.__name__}, not {value!r:.40}")
        return kind(value)

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default the key is required."""
        if (value := self.find(key, kind)) is not None:
            return value
        if default is None:
            raise self.error(f"{self.prefix}{key} is missing")
        return default

    def count(self, key: str, default: int | None = None) -> int:
        return self.get(key, int, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self.get(key, float, default)

    def items(self, key: str, kind: type[Value]) -> list[Value]:
        values = self._raw(key) or []
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise self.error(f"{self.prefix}{key} should be a list of {kind.__name__}")
        return values

    def unasked(self) -> list[str]:
        return [key for key in self.values if key.startswith(self.prefix) and key not in self.asked]
