"""Chooses threads, nodes, GPU experts and the KV cache. Only finding real cards needs torch."""
