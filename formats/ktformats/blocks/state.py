"""What a block keeps of a sequence from one step to the next."""

from dataclasses import dataclass

PAGE = 64  # tokens in one page of the KV cache


@dataclass(frozen=True)
class Paged:
    """An entry for every token, so a sequence can go back to any of them."""

    heads: int
    key_dim: int
    value_dim: int
    latent: bool = False  # the values are the keys' first channels, and are not stored

    @property
    def rope_dim(self) -> int:
        """The rope key that follows a latent. It may be far larger, so it always keeps 16 bits."""
        return self.key_dim - self.value_dim if self.latent and self.value_dim else 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
