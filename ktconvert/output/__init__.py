"""Writes a pack's folder."""
