"""Typed access to config.json."""

from typing import Any

from ktformats.errors import KtError
from ktformats.limits import LARGEST_NUMBER, MOST_LAYERS, MOST_MTP_LAYERS, SMALLEST_NUMBER, WIDEST


def require(holds: object, problem: str) -> None:
    if not holds:
        raise KtError(
            f"config.json: {problem}. If it was edited, restore the original; "
            "otherwise this variant of the model is not supported."
        )


def require_width(width: int, keys: str) -> None:
    require(width <= WIDEST, f"{keys} is {width}, and a matrix can be at most {WIDEST} wide")


class Config:
    """Each reader takes alternative spellings of one key; without a default it is required."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def _find(self, keys: tuple[str, ...], default: object) -> tuple[str, Any]:
        key = next((key for key in keys if key in self.values), keys[0])
        value = self.values.get(key, default)
        require(value is not None, f"{' or '.join(keys)} is missing")
        return key, value

    def count(
        self, *keys: str, default: int | None = None, least: int = 1, most: int = WIDEST
    ) -> int:
        key, value = self._find(keys, default)
        valid = type(value) is int and least <= value <= most
        require(valid, f"{key} must be a whole number from {least} to {most}, not {value!r:.40}")
        return int(value)

    def number(self, *keys: str, default: float | None = None) -> float:
        key, value = self._find(keys, default)
        least, most = SMALLEST_NUMBER, LARGEST_NUMBER
        valid = type(value) in (int, float) and (least <= value <= most or value == default)
        require(valid, f"{key} must be a number from {least:g} to {most:g}, not {value!r:.40}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        _, value = self._find((key,), default)
        require(isinstance(value, bool), f"{key} must be true or false, not {value!r:.40}")
        return bool(value)

    def items(self, key: str) -> list[Any]:
        _, value = self._find((key,), [])
        most = MOST_LAYERS + MOST_MTP_LAYERS  # the longest lists have an item for each layer
        valid = isinstance(value, list) and len(value) <= most
        require(valid, f"{key} must be a list of at most {most} items")
        return list(value)

    def section(self, key: str) -> dict[str, Any]:
        _, value = self._find((key,), {})
        require(isinstance(value, dict), f"{key} must be an object")
        return dict(value)

    def expect(self, key: str, only: object) -> None:
        """Refuses a setting whose other values would change the mathematics."""
        value = self.values.get(key, only)
        require(value == only, f"{key} is {value!r:.40}, and only {only!r} is implemented")
