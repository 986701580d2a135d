"""An 8-bit cache is rotated, so that one large channel does not set a token's scale."""

import math

from ktformats.codecs.tiles import BLOCK

LEAST_BLOCK = 16  # one vector of the CPU kernels


def cache_rotation(width: int, bits: int) -> int:
    """How many channels one Hadamard transform takes; 1 leaves them as they are."""
    block = math.gcd(width, BLOCK)
    return block if bits == 8 and block >= LEAST_BLOCK else 1
