"""Portable kernels on the CPU, in Triton's interpreter.

Triton's own entry needs torch tensors and `TRITON_INTERPRET=1`, which breaks `triton_call`, and it computes on
bf16 bit patterns as if they were integers. This one takes NumPy buffers, rounds as a GPU does, and leaves nothing
patched. It does not emulate races.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from jaxlin.kernels.plans import Launch
from jaxlin.triton import language_lock


def interpret(launch: Launch, reads: dict[str, Any], writes: dict[str, Any]) -> dict[str, Any]:
    """`writes` after the launch."""

    def run(reads: dict[str, Any], writes: dict[str, Any]) -> dict[str, Any]:
        reads, writes = jax.tree.map(lambda x: np.array(x, order="C"), (reads, writes))
        with language_lock.exclusive(), _patched(), np.errstate(all="ignore"):
            InterpretedFunction(launch.kernel.fn)[launch.grid](
                **jax.tree.map(_pointer, reads | writes), **launch.scalars
            )
        return writes

    return jax.pure_callback(run, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), writes), reads, writes)


def _pointer(buffer: np.ndarray) -> tl.tensor:
    dtype = tl.pointer_type(getattr(tl, buffer.dtype.name))
    return tl.tensor(TensorHandle(np.array([buffer.ctypes.data], np.uint64), dtype), dtype)


def _is_bf16(x: TensorHandle) -> bool:
    return x.dtype.scalar == tl.bfloat16


def _widened(x: TensorHandle) -> TensorHandle:
    return TensorHandle(x.data.view(jnp.bfloat16).astype(np.float32), tl.float32) if _is_bf16(x) else x


def _bf16(values: Any) -> TensorHandle:
    return TensorHandle(np.asarray(values, np.float32).astype(jnp.bfloat16).view(np.uint16), tl.bfloat16)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    stock_cast, stock_binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
    stock_dot = InterpreterBuilder.create_dot

    def cast(builder: InterpreterBuilder, x: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return _bf16(_widened(x).data) if dtype.scalar == tl.bfloat16 else stock_cast(builder, _widened(x), dtype)

    def binary(builder: InterpreterBuilder, x: TensorHandle, y: TensorHandle, op: np.ufunc) -> TensorHandle:
        if not _is_bf16(x):
            return stock_binary(builder, x, y, op)
        result = op(_widened(x).data, _widened(y).data)
        return TensorHandle(result, tl.int1) if result.dtype == bool else _bf16(result)

    def dot(builder: InterpreterBuilder, x: TensorHandle, y: TensorHandle, *rest: Any) -> TensorHandle:
        return stock_dot(builder, _widened(x), _widened(y), *rest)

    scope = interpreter._LangPatchScope()
    # Helpers, ours and triton.language's, are JITFunctions: call their Python bodies, as methods too.
    scope.set_attr(triton.JITFunction, "__call__", lambda f, *args, **kwargs: _rewritten(f.fn)(*args, **kwargs))
    scope.set_attr(triton.JITFunction, "__get__", lambda f, x, _=None: f if x is None else functools.partial(f, x))
    scope.set_attr(InterpreterBuilder, "cast_impl", cast)
    scope.set_attr(InterpreterBuilder, "binary_op", binary)
    scope.set_attr(InterpreterBuilder, "create_dot", dot)
    scope.set_attr(InterpreterBuilder, "get_bf16", lambda _, value: _bf16([value]))
    builder = interpreter.interpreter_builder
    scope.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    core = interpreter._patch_lang(tl.standard.cdiv.fn)  # tl.core, which triton.language's helpers call
    try:
        yield
    finally:
        core.restore()
        scope.restore()
