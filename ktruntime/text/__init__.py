"""Turns conversations into token ids, and token ids into answers. It never imports torch."""
