"""Several processes that serve one model, on torch.distributed."""
