"""The GPU's operations in Triton. Only this package imports it."""
