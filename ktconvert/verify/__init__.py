"""Checks a pack: its tensors, the kernels on them, and its distance from the source."""
