"""The converter's GPU kernels."""
