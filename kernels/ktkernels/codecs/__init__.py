"""Encoders and tile layouts of the weight formats."""
