"""Runs a pack in the terminal: answers go to stdout, all else to stderr."""
