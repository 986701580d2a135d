"""A pack's folder: its manifest, its files and its weights."""
