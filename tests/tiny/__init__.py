"""Tiny random checkpoints of every family, named on disk as the released ones are."""

# ruff: noqa: F401
from tiny.checkpoints import oracle, save
from tiny.configs import (
    APART,
    COMMON,
    FAMILIES,
    MODEL_FAMILIES,
    MTP_FAMILIES,
    SMALL_STATEFUL,
    STATEFUL,
    config,
)
from tiny.files import read_tensors, write_small_files, write_tensors
from tiny.models import load
from tiny.quantized import QUANTIZATIONS
from tiny.vocabulary import BOS, CHAT_TEMPLATE, EOS, VOCAB, tokenizer
from tiny.weights import QWEN_MTP_NAMES
