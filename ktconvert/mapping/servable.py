"""Finds what the runtime would refuse in a checkpoint's small files."""

import json
import logging

from ktformats.errors import KtError
from ktformats.pack.manifest import Origin
from ktformats.pack.reader import CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from ktformats.text import decode_text
from ktruntime.engine.defaults import configured_sampling

COPIED_FILES = TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, GENERATION_CONFIG

log = logging.getLogger(__name__)


def check_sampling(small_files: dict[str, bytes], origin: Origin) -> None:
    config = json.loads(small_files.get(GENERATION_CONFIG, b"{}"))
    try:
        configured_sampling(config)
    except KtError as error:
        where = "general.sampling metadata" if origin.format == "gguf" else GENERATION_CONFIG
        raise KtError(
            f"In the {where} of {origin.name}, {error} The pack could not be served. "
            "Correct or remove that value in a local copy of the checkpoint."
        ) from None


def warn_of_bad_template(template: bytes | None) -> None:
    """Only a warning, because `serve` can be given another template."""
    # Late, to stay out of a conversion's peak memory.
    from ktruntime.text.templates.loading import unwrapped
    from ktruntime.text.templates.template import ChatTemplate

    try:
        if template:
            ChatTemplate(unwrapped(decode_text(template, CHAT_TEMPLATE), CHAT_TEMPLATE), {})
    except KtError as error:
        log.warning("`ktruntime serve` will refuse the pack's own template. %s", error)
