"""Turns token ids into token ids: scheduling, the KV pages and sampling."""
