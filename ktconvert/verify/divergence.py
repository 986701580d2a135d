"""How far the pack's own routes and logits are from the source's.

With the source at hand, its outputs are recorded in the `Reference`; otherwise they come from it.
"""

from collections import defaultdict

import torch
from torch import Tensor

from ktconvert.verify.findings import Findings
from ktconvert.verify.reference import Reference
from ktformats.pack.reader import Pack

# KL divergence grows with the square of a codec's error, and twice as fast for dense matrices. That
# allows 0.05 for int8, 0.2 for int4 experts and 0.4 for int4 throughout, where Granite measures
# 0.0035, 0.033 and 0.12.
LEAST_KLD_BOUND, KLD_PER_SQUARED_ERROR = 0.05, {"expert": 8.9, "dense": 17.8}
STEADY_POSITIONS = 64  # the mean over fewer is noisy, so its bound widens
TOP_TOKENS = 128
WORST_LAYERS = 3
ROWS_AT_ONCE = 16  # a row is as long as the vocabulary


class Divergence:
    def __init__(self, saved: Reference) -> None:
        self._saved = saved
        self._routes: dict[str, list[Tensor]] = defaultdict(list)
        self._divergences: list[Tensor] = []
        self._agreements: list[Tensor] = []

    def add_routes(self, part: str, window: int, got: Tensor, expected: Tensor | None) -> None:
        new = None if expected is None else expected.short()
        theirs = self._saved.output(f"{part}.routes", window, len(got), new)
        self._routes[part].append((theirs[..., None] == got[:, None]).any(-1))

    def route_agreement(self, part: str) -> float | None:
        return _mean(self._routes[part]) if part in self._routes else None

    def add_logits(self, window: int, got: Tensor, expected: Tensor | None) -> None:
        tokens = logprobs = None
        if expected is not None:
            top = expected.topk(min(TOP_TOKENS, expected.shape[1]))
            totals = torch.cat([some.logsumexp(-1, True) for some in expected.split(ROWS_AT_ONCE)])
            tokens, logprobs = top.indices.int(), top.values - totals
        tokens = self._saved.output("top_tokens", window, len(got), tokens).long()
        logprobs = self._saved.output("top_logprobs", window, len(got), logprobs)
        self._agreements.append(got.argmax(-1) == tokens[:, 0])
        for rows in torch.arange(len(got)).split(ROWS_AT_ONCE):
            own = got[rows].log_softmax(-1)
            if expected is None:
                divergences = coarse_divergence(logprobs[rows], own.gather(1, tokens[rows]))
            else:
                exact = expected[rows].log_softmax(-1)
                divergences = (exact.exp() * (exact - own)).sum(-1)
            self._divergences.append(divergences)

    def conclude(self, pack: Pack, found: Findings) -> None:
        divergences = torch.cat(self._divergences)
        if not divergences.isfinite().all():
            found.faults.append("The pack's logits are not finite. Convert again.")
            return
        found.divergences, found.kld = divergences.tolist(), float(divergences.mean())
        found.top_token_agreement = _mean(self._agreements)
        bound = _kld_bound(pack) * max(1, STEADY_POSITIONS / len(divergences)) ** 0.5
        if found.kld > bound:
            found.faults.append(
                f"The KL divergence from the source is {found.kld:.3g}, and this format should "
                f"stay under {bound:.2g}. {_worst_layers(found)} Convert with more bits "
                "(--to amxint8, --dense bf16) or with --calibrate."
            )


def _kld_bound(pack: Pack) -> float:
    specs = (spec for part in pack.parts.values() for spec in part.tensors.values())
    bounds = (
        KLD_PER_SQUARED_ERROR.get(s.storage, 0) * pack.codec(s).error_bound ** 2 for s in specs
    )
    return round(max(LEAST_KLD_BOUND, *bounds), 2)


def _worst_layers(found: Findings) -> str:
    """A reference file holds routes, but no layer's output."""
    layers = [each for each in found.layers if not each.part.startswith("mtp")]
    if found.compared_with == "source":
        what, scores = "off by", {each.part: each.error or 0 for each in layers}
    else:
        routed = [each for each in layers if each.route_agreement is not None]
        what, scores = "changed routes", {e.part: 1 - (e.route_agreement or 0) for e in routed}
    worst = sorted(scores, key=scores.__getitem__, reverse=True)[:WORST_LAYERS]
    return f"The worst layers are {', '.join(f'{p} ({what} {scores[p]:.0%})' for p in worst)}."


def coarse_divergence(exact: Tensor, own: Tensor) -> Tensor:
    """From log-probabilities of the top tokens. The rest count as one, so it is a lower bound."""
    p, q = (each.double().exp() for each in (exact, own))
    rest_p, rest_q = ((1 - each.sum(-1)).clamp(min=1e-7) for each in (p, q))
    return ((p * (exact - own)).sum(-1) + rest_p * (rest_p / rest_q).log()).float()


def _mean(flags: list[Tensor]) -> float:
    return float(torch.cat(flags).float().mean())
