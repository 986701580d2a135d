"""Gathers a checkpoint's config, tokenizer and chat template as clean UTF-8."""

import json
from typing import Any

from tokenizers import Tokenizer

from ktconvert.sources.files import Files
from ktformats.errors import KtError
from ktformats.pack import CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from ktformats.text import decode_json, decode_text, refuse_lfs_pointer

TIKTOKEN = "tiktoken.model"


def collect_small_files(files: Files) -> dict[str, bytes]:
    settings = _json(files, TOKENIZER_CONFIG)
    # Older checkpoints name their special tokens in a file of their own.
    for key, token in _json(files, "special_tokens_map.json").items():
        settings[key] = settings.get(key) or token
    objects = {
        CONFIG: _json(files, CONFIG),
        GENERATION_CONFIG: _json(files, GENERATION_CONFIG),
        TOKENIZER_CONFIG: settings,
    }
    texts = {name: json.dumps(value, indent=1) + "\n" for name, value in objects.items() if value}
    texts[TOKENIZER] = _tokenizer(files, settings)
    if template := _chat_template(files, settings):
        texts[CHAT_TEMPLATE] = template
    return {name: text.encode() for name, text in texts.items()}


def _json(files: Files, name: str) -> dict[str, Any]:
    return decode_json(files.contents(name), f"{files.name}/{name}") if name in files.sizes else {}


def _text(files: Files, name: str) -> str:
    return decode_text(files.contents(name), f"{files.name}/{name}")


def _tokenizer(files: Files, settings: dict[str, Any]) -> str:
    if TOKENIZER in files.sizes:
        text = _text(files, TOKENIZER)
        try:
            Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing more specific
            raise KtError(
                f"{files.name}/{TOKENIZER} is not a valid tokenizer ({error}). "
                "Restore the original file."
            ) from None
        return text
    if TIKTOKEN in files.sizes:
        from ktconvert.sources.tiktoken import tokenizer_json

        refuse_lfs_pointer(model := files.contents(TIKTOKEN), f"{files.name}/{TIKTOKEN}")
        return tokenizer_json(model, settings).decode()
    raise KtError(
        f"{files.name} has neither {TOKENIZER} nor {TIKTOKEN}, so the pack could not be served. "
        "Copy the model's tokenizer files there."
    )


def _chat_template(files: Files, settings: dict[str, Any]) -> str | None:
    if CHAT_TEMPLATE in files.sizes:
        return _text(files, CHAT_TEMPLATE)
    template = (settings | _json(files, "chat_template.json")).get("chat_template")
    if isinstance(template, list):
        named = [item for item in template if isinstance(item, dict)]
        template = {item.get("name"): item.get("template") for item in named}.get("default")
    return template if isinstance(template, str) else None
