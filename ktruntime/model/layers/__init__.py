"""Each block's forward pass."""
