"""The kernels of the model's operations."""
