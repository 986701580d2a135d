"""Streaming parsers that split a model's output into reasoning, content and tool calls."""
