"""The size of the CPU's KV cache, for its kernels and for the planner, which has no torch."""

from ktformats.blocks.state import PAGE, Paged


def page_bytes(shape: Paged, bits: int) -> tuple[int, int, int]:
    """Of one page's keys on the CPU, of its values, and of rope keys that are stored apart."""

    def size(dim: int, bits: int) -> int:
        return shape.heads * PAGE * ((dim + -dim % 16) * bits // 8 + (4 if bits == 8 else 0))

    apart = shape.rope_dim if bits == 8 else 0
    values = 0 if shape.latent else size(shape.value_dim, bits)
    return size(shape.key_dim - apart, bits), values, size(apart, 16)
