"""The checkpoint formats that can be converted."""
