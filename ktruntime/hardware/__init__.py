"""A machine's CPUs, memory and GPUs, read from it or from a file."""
