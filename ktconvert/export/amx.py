"""KTransformers' AMXINT4 and AMXINT8: one symmetric scale per row, and codes in AMX tiles."""

import numpy as np

EDGE = {4: 128, 8: 64}  # rows of a band, and columns of a tile; there is no padding
PANEL_COLUMNS = 3584


def quantize(values: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Rounds as kt-kernel does. A weight is `byte * scale`; INT4 bytes are multiples of 16.

    No byte is -128, which kt-kernel's AVX-512 kernel cannot negate.
    """
    largest = np.abs(values).max(1)
    scales = largest / np.float32(112) if bits == 4 else largest * np.float32(1 / 127)
    usable = scales >= np.finfo(np.float32).tiny
    inverse = np.divide(1, scales, out=np.zeros_like(scales), where=usable)
    codes = np.rint(values * inverse[:, None]).astype(np.int8)
    if bits == 4:
        codes = np.sign(codes) * ((np.abs(codes) + 8) & -16)
    return codes, scales


def tile(codes: np.ndarray, bits: int) -> np.ndarray:
    """Whole bands of rows in stored order, as `[rows, bytes]` so that runs of bands can be cut."""
    edge, panels = EDGE[bits], []
    bands = len(codes) // edge
    for start in range(0, codes.shape[1], PANEL_COLUMNS):
        panel = codes[:, start : start + PANEL_COLUMNS].view(np.uint8)
        if bits == 4:  # a byte pairs columns c and c + 64
            pairs = panel.reshape(len(panel), -1, 2, 64)
            panel = np.bitwise_or(pairs[:, :, 0] >> 4, pairs[:, :, 1])
        quads = np.ascontiguousarray(panel).view(np.uint32)
        # [band, strip, half, row, tile, group] -> [band, strip, tile, half, group, row]
        quads = quads.reshape(bands, edge // 32, 2, 16, -1, 16).transpose(0, 1, 4, 2, 5, 3)
        panels.append(quads.reshape(bands, -1))
    return np.concatenate(panels, 1).view(np.uint8).reshape(len(codes), -1)
