"""Gathers a checkpoint's config, tokenizer and chat template as clean UTF-8."""

import json
from typing import Any

from ktconvert.sources.files import Files
from ktconvert.sources.tiktoken import TIKTOKEN, tokenizer_json
from ktformats.errors import KtError
from ktformats.pack.reader import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
)
from ktformats.tokenizer import parse_tokenizer


def collect_small_files(files: Files) -> dict[str, bytes]:
    settings = files.json(TOKENIZER_CONFIG)
    # Older checkpoints name their special tokens in a file of their own.
    for key, token in files.json("special_tokens_map.json").items():
        settings[key] = settings.get(key) or token
    objects = {name: files.json(name) for name in (CONFIG, GENERATION_CONFIG)}
    objects[TOKENIZER_CONFIG] = settings
    texts = {name: json.dumps(value, indent=1) + "\n" for name, value in objects.items() if value}
    texts[TOKENIZER] = _tokenizer(files, settings)
    if template := _chat_template(files, settings):
        texts[CHAT_TEMPLATE] = template
    return {name: text.encode() for name, text in texts.items()}


def _tokenizer(files: Files, settings: dict[str, Any]) -> str:
    if TOKENIZER in files.sizes:
        parse_tokenizer(text := files.text(TOKENIZER), f"{files.name}/{TOKENIZER}")
        return text
    if TIKTOKEN in files.sizes:
        return tokenizer_json(files.text(TIKTOKEN), settings).decode()
    raise KtError(
        f"{files.name} has neither {TOKENIZER} nor {TIKTOKEN}, so the pack could not be served. "
        "Copy the model's tokenizer files there."
    )


def _chat_template(files: Files, settings: dict[str, Any]) -> str | None:
    if CHAT_TEMPLATE in files.sizes:
        if not (text := files.text(CHAT_TEMPLATE)).strip():
            raise KtError(
                f"{files.name}/{CHAT_TEMPLATE} is empty. Download it again, or delete it if the "
                "model has no template of that name."
            )
        return text
    template = (settings | files.json("chat_template.json")).get("chat_template")
    if isinstance(template, list):
        named = (item for item in template if isinstance(item, dict))
        template = next((t.get("template") for t in named if t.get("name") == "default"), None)
    return template if isinstance(template, str) else None
