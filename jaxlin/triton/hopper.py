"""Launching the Hopper kernels of the recurrences."""

import jax
import jax.numpy as jnp
import triton

from jaxlin.kernels.hopper.tiles import SIZE
from jaxlin.packing import Packing
from jaxlin.triton.launch import Buffers, launch
from jaxlin.triton.packing import words
from jaxlin.triton.transforms import Arrays

TILE: int = SIZE.value


def suits(implementation: str, compute_capability: int, *arrays: jax.Array) -> bool:
    """Whether these arrays are whole bfloat16 tiles, on a GPU that has the kernels."""
    tiled = all(x.dtype == jnp.bfloat16 and x.shape[-1] % TILE == 0 for x in arrays)
    return tiled and (implementation, compute_capability) == ("triton", 90)


def readable(log_w: jax.Array) -> jax.Array:
    return log_w if log_w.dtype == jnp.bfloat16 else log_w.astype(jnp.float32)


def saved_tiles(inputs: Arrays) -> jax.ShapeDtypeStruct:
    """A tile for each program and chunk."""
    batch, T, _, _ = inputs[0].shape
    return jax.ShapeDtypeStruct((batch, T + -T % TILE, _programs_a_row(inputs), TILE), jnp.bfloat16)


def walk(
    kernel: triton.JITFunction, inputs: Arrays, packing: Packing | None, reads: Buffers, writes: Buffers, **more: int
) -> Buffers:
    """A program for each tile of each head's state. `inputs` start with r, log_w, k and v."""
    batch, T, H, _ = inputs[0].shape
    reads = {"inputs": inputs, "packing_ptr": words(packing, TILE), **reads}
    return launch(kernel, 90, batch * _programs_a_row(inputs), reads, writes, chunks=triton.cdiv(T, TILE), H=H, **more)


def _programs_a_row(inputs: Arrays) -> int:
    (_, _, H, K), V = inputs[0].shape, inputs[3].shape[-1]
    return H * K * V // TILE**2
