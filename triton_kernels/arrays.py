"""Functions of arrays, in what `jax.numpy` and `torch` have in common. `xp` is either module."""

from typing import Any

from .plans import Array


def identity(xp: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """The M of stretches.py that changes nothing. One column stands for a diagonal."""
    return xp.broadcast_to(xp.ones(1, dtype=dtype) if shape[-1] == 1 else xp.eye(shape[-1], dtype=dtype), shape)


def padded(xp: Any, x: Array, *sizes: int) -> Array:
    """With zeros up to these sizes of the last axes."""
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        if missing := size - x.shape[axis]:
            x = xp.concatenate([x, xp.zeros((*x.shape[:axis], missing, *x.shape[axis + 1 :]), dtype=x.dtype)], axis)
    return x


def zero_if_reset_first(xp: Any, state: Array, resets: Array, mask: Array) -> Array:
    """The state with zeros in the rows that start with a reset, even where it held NaN."""
    reset = (resets & (xp.cumsum(mask, -1) == 1)).any(-1)
    return xp.where(reset[..., *[None] * (state.ndim - reset.ndim)], 0, state)
