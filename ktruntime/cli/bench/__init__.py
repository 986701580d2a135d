"""Measures how fast a pack runs."""
