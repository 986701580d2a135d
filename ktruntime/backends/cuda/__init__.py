"""The decoder on a GPU, with most routed experts on the CPU."""
