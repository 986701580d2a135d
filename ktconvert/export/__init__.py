"""A pack in other forms: an archive, or the CPU weight folder of KTransformers."""
