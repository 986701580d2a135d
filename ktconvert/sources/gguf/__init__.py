"""GGUF checkpoints, presented as the Hugging Face model they were made from."""

from ktconvert.sources.gguf.source import open_gguf

__all__ = ["open_gguf"]
