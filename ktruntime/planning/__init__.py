"""Chooses ranks, threads, NUMA nodes, GPU experts and the KV cache's size. It imports no torch."""
