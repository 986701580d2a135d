"""GGUF checkpoints, presented as the Hugging Face model they were made from."""
