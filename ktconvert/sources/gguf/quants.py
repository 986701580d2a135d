"""GGML's quantization types. Rows are stored as whole blocks, so any run of them decodes alone."""

import math
from enum import IntEnum
from functools import cache

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type

from ktconvert.sources.safetensors.schemes import widen_fp8
from ktformats.errors import KtError


class NewerType(IntEnum):
    """What llama.cpp has, and the gguf package does not."""

    F8_E4M3 = 43


AnyType = Type | NewerType
# Weights and bytes of a block
SIZES: dict[int, tuple[int, int]] = {NewerType.F8_E4M3: (1, 1)}
SIZES.update(GGML_QUANT_SIZES.items())
IK_TYPES = {
    133: "Q6_0", 137: "IQ2_K", 138: "IQ3_K", 139: "IQ4_K", 140: "IQ5_K", 141: "IQ6_K",
    144: "IQ4_KS", 145: "IQ2_KS", 146: "IQ4_KSS", 152: "IQ5_KS", 153: "IQ2_KT", 154: "IQ3_KT",
    155: "IQ4_KT", 156: "IQ3_KS", 157: "IQ2_KL", 158: "IQ1_KT",
}  # fmt: skip
# Type: (bytes of scales that open a block, bytes whose low nibbles precede their high ones).
NIBBLE_LAYOUTS: dict[int, tuple[int, int]] = {
    Type.Q4_0: (2, 16),
    Type.Q4_1: (4, 16),
    Type.Q4_K: (16, 32),
    Type.NVFP4: (4, 8),
}
LONG_ROW = 1 << 14
EXPERT_TABLE = ".ffn_gate_tid2eid.weight"  # the one tensor of integers


@cache
def _decodable(number: int) -> bool:
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[Type(number)][1]), np.uint8), Type(number))
    except (ValueError, NotImplementedError):
        return False
    return True


def readable_type(number: int, tensor: str) -> AnyType:
    if number == NewerType.F8_E4M3:
        return NewerType(number)
    if _decodable(number) or (number == Type.I32 and tensor.endswith(EXPERT_TABLE)):
        return Type(number)
    names = {kind.value: kind.name for kind in Type}
    names |= {key: f"{name} of ik_llama.cpp" for key, name in IK_TYPES.items()}
    name = names.get(number, f"number {number} (from a newer llama.cpp, or a fork)")
    raise KtError(
        f"{tensor} has the type {name}, which cannot be read. Use a GGUF file in llama.cpp's "
        "usual types, such as Q4_K_M or Q8_0, or the original checkpoint."
    )


def to_floats(rows: np.ndarray, kind: AnyType) -> np.ndarray:
    """`[rows, bytes]` to `[rows, columns]` in float32."""
    weights, size = SIZES[kind]
    shape = (len(rows), rows.shape[1] // size * weights)
    if not rows.size:
        return np.empty(shape, np.float32)
    if isinstance(kind, NewerType):
        return widen_fp8(torch.tensor(rows).view(torch.float8_e4m3fn)).numpy()
    if kind == Type.I32:
        return rows.view(np.int32).astype(np.float32)
    # gguf takes 16 rows at a time. With longer rows it spends less time holding the GIL.
    blocks = math.gcd(rows.size // size, LONG_ROW // weights)
    if blocks * size > rows.shape[1]:
        rows = rows.reshape(-1, blocks * size)
    with np.errstate(all="ignore"):  # the converter reports weights that are not finite
        return dequantize(rows, kind).reshape(shape)


def to_nibbles(rows: np.ndarray, kind: AnyType) -> np.ndarray:
    """`[rows, bytes]` to `[rows, columns]` of levels. A Q4_0 group's step may be negative."""
    (weights, size), (scales, run) = SIZES[kind], NIBBLE_LAYOUTS[kind]
    packed = rows.reshape(-1, size)[:, scales:].reshape(-1, run)
    levels = np.concatenate([packed & 15, packed >> 4], axis=1)
    return levels.reshape(len(rows), rows.shape[1] // size * weights)
