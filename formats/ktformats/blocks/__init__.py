"""The blocks that layers are made of: their dimensions, tensors, split across ranks and state."""
