"""Rebuilds the tokenizer, chat template and generation settings from GGUF metadata."""

import json
from operator import neg
from typing import Any

from gguf import TokenType

from ktconvert.sources.bpe import RULES, Merges, bpe_json, byte_level_stages, merges_by_rank
from ktconvert.sources.gguf.metadata import Metadata
from ktformats.errors import KtError
from ktformats.pack.reader import CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG

# These end a reply wherever they are control tokens. Files often declare only one of them.
STOP_TOKENS = (
    *("<|endoftext|>", "<|im_end|>", "[EOS]", "[e~[", "<|return|>", "<|call|>"),
    *("<eos>", "<turn|>", "<|tool_response>"),
)
GLM_STOP_TOKENS = ("<|user|>", "<|observation|>")
NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # GGUF's names for them
ADDED = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
SPACE = "▁"


def to_json(values: dict[str, Any]) -> bytes:
    return json.dumps(values, indent=2, ensure_ascii=False).encode() + b"\n"


class Vocabulary:
    """The constructor only validates. `files` does the slow work of building the tokenizer."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata, self.keys = metadata, metadata.under("tokenizer.ggml")
        model, self.pre = self.keys.get("model", str), self.keys.get("pre", str, "default")
        self.sentencepiece = model == "llama"
        self.byte_level = model not in ("llama", "gemma4")  # Gemma's has pieces, but lists merges
        if self.byte_level and (model != "gpt2" or self.pre not in RULES):
            raise KtError(
                f"{metadata.name} has a tokenizer whose rule for splitting text is not known "
                f"(model {model!r:.40}, pre {self.pre!r:.40}). Known: {', '.join(RULES)}, "
                "gemma4 and SentencePiece. Convert the original checkpoint instead."
            )
        self.tokens, self.types = self.keys.items("tokens", str), self.keys.items("token_type", int)
        self.scores = self.keys.items("scores", float)
        scores = self.scores if self.sentencepiece else self.types
        if not 0 < len(self.tokens) == len(self.types) == len(scores):
            raise metadata.error("the tokenizer's lists are missing or differ in length")
        self.ids = {
            name: number
            for name in (*NAMED.values(), "eot", "eom")
            if (number := self.keys.find(f"{name}_token_id", int)) is not None
            and 0 <= number < len(self.tokens)  # llama.cpp writes -1 for none
        }

    def stop_ids(self) -> list[int]:
        texts = STOP_TOKENS + (GLM_STOP_TOKENS if self.pre.startswith("glm") else ())
        declared = [self.ids[name] for name in ("eos", "eot", "eom") if name in self.ids]
        known = [number for number in self._added() if self.tokens[number] in texts]
        return list(dict.fromkeys(declared + known))

    def files(self) -> dict[str, bytes]:
        add_bos = "bos" in self.ids and self.keys.get("add_bos_token", bool, not self.byte_level)
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "add_bos_token": add_bos,
            **{f"{k}_token": self.tokens[self.ids[n]] for k, n in NAMED.items() if n in self.ids},
        }
        files = {
            TOKENIZER: self._tokenizer_json(add_bos),
            TOKENIZER_CONFIG: to_json(settings),
            GENERATION_CONFIG: to_json(self._generation_config()),
        }
        if template := self.metadata.find("tokenizer.chat_template", str):
            files[CHAT_TEMPLATE] = template.encode()
        return files

    def _generation_config(self) -> dict[str, Any]:
        sampling = self.metadata.under("general.sampling")
        values = {
            "bos_token_id": self.ids.get("bos"),
            "eos_token_id": self.stop_ids(),
            "temperature": sampling.find("temp", float),
            "top_k": sampling.find("top_k", int),
            "top_p": sampling.find("top_p", float),
            "min_p": sampling.find("min_p", float),
            "repetition_penalty": sampling.find("penalty_repeat", float),
        }
        return {key: value for key, value in values.items() if value is not None}

    def _added(self) -> dict[int, bool]:
        return {i: ADDED[TokenType(kind)] for i, kind in enumerate(self.types) if kind in ADDED}

    def _tokenizer_json(self, add_bos: bool) -> bytes:
        stages = byte_level_stages(RULES[self.pre]) if self.byte_level else self._sentencepiece()
        if add_bos:
            stages["post_processor"] = _prepend(self.tokens[self.ids["bos"]], self.ids["bos"])
        # llama.cpp pads the list to the embedding's length with tokens that the original lacks.
        used = max((i for i, kind in enumerate(self.types) if kind != TokenType.UNUSED), default=0)
        return bpe_json(self.tokens[: used + 1], self._merges(), self._added(), stages)

    def _merges(self) -> Merges:
        if self.sentencepiece or self.pre == "kimi-k2":  # defined by ranks, not by a list
            ranks = map(neg, self.scores) if self.sentencepiece else range(len(self.types))
            ranked = zip(self.tokens, ranks, self.types)
            return merges_by_rank({t: rank for t, rank, kind in ranked if kind == TokenType.NORMAL})
        if not (merges := self.keys.items("merges", str)):
            raise self.metadata.error("tokenizer.ggml.merges is missing")
        return [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]

    def _sentencepiece(self) -> dict[str, Any]:
        prefix = self.keys.get("add_space_prefix", bool, self.sentencepiece)
        unknown = next((t for t, k in zip(self.tokens, self.types) if k == TokenType.UNKNOWN), None)
        decoders: list[dict[str, Any]] = [
            {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": int(prefix), "stop": 0},
        ]
        return {
            "pre_tokenizer": {
                "type": "Metaspace",
                "replacement": SPACE,
                "prepend_scheme": "first" if prefix else "never",
                "split": False,
            },
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"byte_fallback": True, "fuse_unk": True, "unk_token": unknown},
        }


def _prepend(token: str, number: int) -> dict[str, Any]:
    first, second = (
        [{"SpecialToken": {"id": token, "type_id": i}}, {"Sequence": {"id": name, "type_id": i}}]
        for i, name in enumerate("AB")
    )
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }
