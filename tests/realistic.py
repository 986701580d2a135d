"""Random tensors with what real ones have and Gaussian noise lacks: outliers and unequal scales."""

import torch

from ktformats.blocks.state import Paged

LATENT = Paged(1, 576, 512, latent=True)
# Name: (cache, the channels of its keys and values that are larger, by how much)
LARGE_CHANNELS = {
    "a rope key of 10 times the latent": (LATENT, slice(512, None), 10),
    "a rope key of 100 times the latent": (LATENT, slice(512, None), 100),
    "an outlier in the latent": (LATENT, slice(7, 8), 30),
    "an outlier in keys and values": (Paged(2, 128, 128), slice(7, 8), 30),
}


def matrix(shape, generator):
    """Rows and columns differ in size, and one row in 32 holds a weight of 20 to 60 sigma."""

    def sizes(*axes):
        return (0.3 * torch.randn(axes, generator=generator)).exp()

    values = torch.randn(shape, generator=generator) * sizes(*shape[:-1], 1) * sizes(shape[-1])
    rows = values.view(-1, shape[-1])[16::32]
    columns = torch.randint(shape[-1], (len(rows), 1), generator=generator)
    large = 20 + 40 * torch.rand(len(rows), 1, generator=generator)
    rows.scatter_(1, columns, rows.gather(1, columns).sign() * large)
    return values / values.square().mean().sqrt()


def norm_weight(size, generator):
    """Its input gets an outlier channel."""
    values = 1 + 0.2 * torch.randn(size, generator=generator)
    values[torch.randint(size, (), generator=generator)] *= size**0.5 / 2
    return values / values.square().mean().sqrt()


def attention_inputs(case, tokens, heads=4):
    """Queries are small where keys are large, except that scores lean on the rope key."""
    shape, channels, factor = LARGE_CHANNELS[case]
    generator = torch.Generator().manual_seed(tokens)
    q, k, v = (
        torch.randn(tokens, count, shape.key_dim, generator=generator)
        for count in (heads, shape.heads, shape.heads)
    )
    q[..., channels] *= 3 / factor
    k[..., channels] *= factor
    v[..., channels] *= factor
    return q * shape.key_dim**-0.5, k, None if shape.latent else v
