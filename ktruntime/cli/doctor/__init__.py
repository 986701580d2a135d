"""Checks of the machine and of a pack."""
