"""Stages that treat each token by itself.

A strided view is three arguments: its address, and the floats between tokens and between heads.
"""

import math

import numpy as np

from ktkernels.compiler.native import Kernel
from ktkernels.compiler.pointers import Bytes, Floats, Ints, Longs
from ktkernels.compiler.vector import (
    address,
    as_floats,
    as_ints,
    as_shorts,
    copy,
    fma,
    lane_sum,
    load,
    splat,
    store,
    widen_half,
)
from ktkernels.ops.activations import gated, hadamard_in_place
from ktkernels.ops.floatmul import BFLOAT16, FLOAT32
from ktkernels.threads.worker import my_rows


@Kernel
def lookup(
    worker: Longs,
    rows: int,
    ids: Ints,
    table: Bytes,
    kind: int,
    stride: int,
    width: int,
    scale: float,
    out: Floats,
    out_stride: int,
) -> None:
    for row in my_rows(worker, rows):
        start, target = ids[row] * stride, out + row * out_stride
        if kind == FLOAT32:
            copy(target, as_floats(table) + start, 4 * width)
        elif kind == BFLOAT16:
            for k in range(width):
                as_ints(target)[k] = as_shorts(table)[start + k] << 16
        else:
            for k in range(width):
                target[k] = widen_half(as_shorts(table)[start + k])
        for k in range(0, width, 16):
            store(target + k, load(target + k, width - k) * scale, width - k)


@Kernel
def add(
    worker: Longs,
    rows: int,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    width: int,
    scale: float,
    out: Floats,
    out_stride: int,
) -> None:
    """x + scale * y"""
    for row in my_rows(worker, rows):
        left, right, target = x + row * x_stride, y + row * y_stride, out + row * out_stride
        for k in range(0, width, 16):
            left_over = width - k
            total = fma(load(right + k, left_over), scale, load(left + k, left_over))
            store(target + k, total, left_over)


@Kernel
def swiglu(
    worker: Longs,
    rows: int,
    gate: Floats,
    gate_stride: int,
    up: Floats,
    up_stride: int,
    width: int,
    out: Floats,
    out_stride: int,
) -> None:
    for row in my_rows(worker, rows):
        left, right, target = gate + row * gate_stride, up + row * up_stride, out + row * out_stride
        for k in range(0, width, 16):
            store(
                target + k, gated(load(left + k, width - k), load(right + k, width - k)), width - k
            )


@Kernel
def copy_heads(
    worker: Longs,
    rows: int,
    x: Floats,
    x_stride: int,
    x_head_stride: int,
    heads: int,
    width: int,
    out: Floats,
    out_stride: int,
    out_head_stride: int,
) -> None:
    for row in my_rows(worker, rows):
        for head in range(heads):
            target = out + (row * out_stride + head * out_head_stride)
            copy(target, x + (row * x_stride + head * x_head_stride), 4 * width)


@Kernel
def norm(
    worker: Longs,
    rows: int,
    x: Floats,
    x_stride: int,
    x_head_stride: int,
    heads: int,
    width: int,
    weight: Floats,
    bias: Floats,
    eps: float,
    out: Floats,
    out_stride: int,
) -> None:
    """RMSNorm, or with a bias, LayerNorm."""
    for row in my_rows(worker, rows):
        for head in range(heads):
            source = x + (row * x_stride + head * x_head_stride)
            target, mean = out + (row * out_stride + head * width), 0.0
            if address(bias):
                for k in range(width):
                    mean += source[k] / width
                for k in range(width):
                    target[k] = source[k] - mean
                source = target
            even = odd = splat(0.0)
            for k in range(0, width, 32):
                one, other = load(source + k, width - k), load(source + (k + 16), width - k - 16)
                even, odd = fma(one, one, even), fma(other, other, odd)
            gain = 1 / math.sqrt(lane_sum(even + odd) / width + eps)
            for k in range(0, width, 16):
                value = load(source + k, width - k) * gain * load(weight + k, width - k)
                if address(bias):
                    value += load(bias + k, width - k)
                store(target + k, value, width - k)


@Kernel
def angles(
    worker: Longs,
    rows: int,
    positions: Ints,
    frequencies: Floats,
    pairs: int,
    amplitude: float,
    out: Floats,
    out_stride: int,
) -> None:
    """Each row is the cosines, then the sines."""
    for row in my_rows(worker, rows):
        for pair in range(pairs):
            angle = np.float32(positions[row]) * frequencies[pair]
            out[row * out_stride + pair] = math.cos(angle) * amplitude
            out[row * out_stride + pairs + pair] = math.sin(angle) * amplitude


@Kernel
def rope(
    worker: Longs,
    rows: int,
    x: Floats,
    x_stride: int,
    x_head_stride: int,
    heads: int,
    width: int,
    turns: Floats,
    turns_stride: int,
    pairs: int,
    interleaved: int,
    out: Floats,
    out_stride: int,
) -> None:
    """Turns the first channels of each head, and leaves the pairs' halves apart either way."""
    for row in my_rows(worker, rows):
        cosines = turns + row * turns_stride
        for head in range(heads):
            source = x + (row * x_stride + head * x_head_stride)
            target = out + (row * out_stride + head * width)
            if width > 2 * pairs:
                copy(target + 2 * pairs, source + 2 * pairs, 4 * (width - 2 * pairs))
            if interleaved:
                for k in range(pairs):
                    target[k], target[pairs + k] = source[2 * k], source[2 * k + 1]
                source = target
            for k in range(0, pairs, 16):
                count = pairs - k
                a, b = load(source + k, count), load(source + (pairs + k), count)
                cos, sin = load(cosines + k, count), load(cosines + (pairs + k), count)
                store(target + k, a * cos - b * sin, count)
                store(target + (pairs + k), b * cos + a * sin, count)


@Kernel
def hadamard(
    worker: Longs,
    rows: int,
    x: Floats,
    x_stride: int,
    x_head_stride: int,
    heads: int,
    dim: int,
    width: int,
    block: int,
    out: Floats,
    out_stride: int,
) -> None:
    """Rotates each `block` of a head's first `width` channels, and copies the others."""
    gain = 1 / math.sqrt(block)
    for row in my_rows(worker, rows):
        for head in range(heads):
            target = out + (row * out_stride + head * dim)
            copy(target, x + (row * x_stride + head * x_head_stride), 4 * dim)
            for k in range(0, width, 16):
                store(target + k, load(target + k) * gain)
            for index in range(width // block):
                hadamard_in_place(target + index * block, block)
