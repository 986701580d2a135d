"""Converts checkpoints to packs, and verifies them. The command line is the interface."""
