"""Writes the CPU weight folders of KTransformers."""
