"""Converts checkpoints to packs, and verifies them.

The `ktconvert` command is the whole interface: no Python name in this package is public.
"""

__all__: list[str] = []
