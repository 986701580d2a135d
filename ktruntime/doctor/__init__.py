"""Checks of the machine, of a pack, and of where a loaded model's pages are."""
