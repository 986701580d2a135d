"""Hugging Face checkpoints: a config, safetensors shards and tokenizer files."""
