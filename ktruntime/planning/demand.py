"""How much KV cache a run must have, and how much it can use."""

from ktformats.architecture import Architecture
from ktformats.blocks.state import PAGE, pages_for
from ktruntime.config.options import ModelOptions

AMPLE_TOKENS = 1 << 16  # so that a model with a short context still serves many requests
USABLE_TOKENS = 4096  # a smaller cache on the card has to be asked for


def wanted_context(model: Architecture, options: ModelOptions) -> int:
    return options.context or model.context


def context_with(model: Architecture, options: ModelOptions, pages: int) -> int:
    return min(wanted_context(model, options), pages * PAGE)


def least_pages(model: Architecture, options: ModelOptions, on_card: bool) -> int:
    unasked = min(model.context, USABLE_TOKENS) if on_card else 1
    return pages_for(options.kv_tokens or options.context or unasked)


def ample_pages(model: Architecture, options: ModelOptions, on_card: bool) -> int:
    contexts = wanted_context(model, options) * (1 if on_card else 2)
    return pages_for(options.kv_tokens or max(contexts, AMPLE_TOKENS))
