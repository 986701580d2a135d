"""Each block's forward pass. A tensor rank computes its own heads or columns of a sum."""
