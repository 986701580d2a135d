"""One row of the doctor's table."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    value: str
    status: Literal["ok", "warning", "error"] = "ok"  # after an error, `serve` would not start
    fix: str | None = None


def judged(name: str, value: str, wrong: object, fix: str) -> Finding:
    return Finding(name, value, "warning", fix) if wrong else Finding(name, value)


def render(findings: Iterable[Finding]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"{finding.status:<8}{finding.name:<18}{finding.value}")
        if finding.fix:
            lines.append(f"{'':<26}Fix: {finding.fix}")
    return "\n".join(lines)
