"""Gives Triton's interpreter the bfloat16 of a GPU: it would truncate, and multiply the bits.

It also spares the interpreter the work that it would repeat for every launch and operation.
"""

from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

cast, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op


patch_language, patch_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor
patched = set()


def patch_once(function):
    """Each launch, and each call from a kernel, would patch the whole language again."""
    if function.__module__ not in patched:
        patched.add(function.__module__)
        patch_language(function)
    return SimpleNamespace(restore=lambda: None)


interpreter._patch_lang = patch_once
# Without `debug`, it works out whether each integer overflows and then ignores the answer.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def remember_types():
    """Describing an operation's result would take longer than computing it."""
    np_dtype, new_block, new_tensor = (
        interpreter._get_np_dtype,
        tl.block_type.__init__,
        tl.tensor.__init__,
    )
    np_dtypes, blocks, tensors = {}, {}, {}

    def known_np_dtype(kind):
        if kind.name not in np_dtypes:
            np_dtypes[kind.name] = np_dtype(kind)
        return np_dtypes[kind.name]

    def known_block(block, element, shape):
        if (key := (element.name, *(getattr(size, "value", size) for size in shape))) not in blocks:
            new_block(block, element, shape)
            blocks[key] = dict(vars(block))
        vars(block).update(blocks[key])

    def known_tensor(tensor, handle, kind):
        if kind.name not in tensors:
            new_tensor(tensor, None, kind)
            tensors[kind.name] = dict(vars(tensor))
        vars(tensor).update(tensors[kind.name], handle=handle)

    interpreter._get_np_dtype = known_np_dtype
    tl.block_type.__init__, tl.tensor.__init__ = known_block, known_tensor


if triton.knobs.runtime.interpret:  # the compiler has these classes too
    remember_types()


def patch_tensor_and_index(tensor, *scope):
    """Triton 3.6 takes a loop's bound from an array of one number, which numpy 2.4 refuses."""
    patch_tensor(tensor, *scope)
    tensor.__index__ = lambda self: int(self.handle.data.item())


interpreter._patch_lang_tensor, launch = patch_tensor_and_index, InterpretedFunction.run


def strict_launch(function, *arguments, **named):
    """A GPU's launcher converts every `int` and `float` argument, even one that is never read."""
    for name, value in named.items():
        kind = function.fn.__annotations__.get(name)
        if kind is int:
            assert isinstance(value, int) and -(2**31) <= value < 2**31, f"{name} is {value}"
        elif kind is float:
            assert isinstance(value, int | float), f"{name} is {value}"
    return launch(function, *arguments, **named)


InterpretedFunction.run = strict_launch


def floats(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def rounding_cast(builder, source, kind):
    if kind.scalar == tl.bfloat16:
        rounded = torch.from_numpy(floats(source)).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(floats(source), tl.float32)
    return cast(builder, source, kind)


def dot(builder, a, b, start, *precision):
    """In float32, which is exact for up to 1,024 products of bytes, and far quicker."""
    return TensorHandle((floats(a) @ floats(b)).astype(start.data.dtype) + start.data, start.dtype)


def typed_binary(builder, left, right, operation):
    """It would give a comparison its operands' type, and so broadcast it as numbers."""
    result = binary(builder, left, right, operation)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


np.seterr(all="ignore")  # kernels compute on rows that nobody has written, and nobody reads
InterpreterBuilder.binary_op = typed_binary
InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = rounding_cast, dot
