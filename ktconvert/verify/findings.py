"""What verification found, the bounds that it holds a pack to, and the report."""

from dataclasses import dataclass, field

# Relative RMS distances. Real models measure about half of the first and a sixth of the second.
TENSOR_BOUNDS = {"int4": 0.15, "int8": 0.05}
ROW_BOUND = 0.5  # for any single row
KERNEL_BOUND = 0.10  # of a branch's output, which 8-bit activations alone put at 0.01 to 0.03
LEAST_ROUTE_AGREEMENT = 0.95  # on equal input; only near-ties may differ
NOTICEABLE_KLD = 0.3
MOST_FAULTS_SHOWN = 12


@dataclass
class LayerFinding:
    part: str
    kernel_error: float  # the kernels against the pack's weights in float32
    error: float | None  # the kernels against the source


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    files: int | None = None
    matrices: int | None = None
    tensor_errors: dict[str, float] = field(default_factory=dict)  # the worst, by format
    kernels: str | None = None
    tokens: int | None = None
    layers: list[LayerFinding] = field(default_factory=list)
    kld: float | None = None
    top_token_agreement: float | None = None


def render(found: Findings) -> str:
    lines = []
    if found.files is not None:
        lines += ["Is every tensor present, intact and the right one?"]
        lines += [f"  Checked {found.files:,} files against their checksums."]
    if found.matrices is not None:
        lines += [f"  Compared {found.matrices:,} tensors with the source."]
        lines += [
            f"  The worst {format} matrix is off by {error:.2%} (bound {TENSOR_BOUNDS[format]:.0%})."
            for format, error in found.tensor_errors.items()
        ]
    if found.layers:
        worst = max(found.layers, key=lambda layer: layer.kernel_error)
        lines += [
            "Do the kernels compute what the pack's weights say?",
            f"  Ran {found.tokens:,} tokens on the {found.kernels} kernels. The worst part, "
            f"{worst.part}, is off by {worst.kernel_error:.2%} (bound {KERNEL_BOUND:.0%}).",
        ]
    if found.kld is not None:
        lines += ["How far is the pack from the source?"]
        lines += [f"  {l.part:<10} {l.error:6.2%}" for l in found.layers if l.error is not None]  # noqa: E741
        lines += [
            f"  KL divergence {found.kld:.4f}, "
            f"and the same top token at {found.top_token_agreement:.1%} of positions."
        ]
        if found.kld > NOTICEABLE_KLD:
            lines += ["  That is far enough to notice. Try amxint8, or --dense bf16."]
    lines += [f"Not checked: {check}" for check in found.not_checked]
    lines += [f"FAULT: {fault}" for fault in found.faults[:MOST_FAULTS_SHOWN]]
    return "\n".join([*lines, "FAILED" if found.faults else "OK"])
