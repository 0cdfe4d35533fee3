"""Launching the Hopper kernels of the recurrences."""

import jax
import jax.numpy as jnp
import triton

from jaxlin.device import Target
from jaxlin.kernels.hopper.tiles import SIZE
from jaxlin.triton.launch import Buffers, launch
from jaxlin.triton.packing import words
from jaxlin.triton.stretches import Job

TILE: int = SIZE.value


def suits(target: Target, *arrays: jax.Array) -> bool:
    """Whether these arrays are whole bfloat16 tiles, on a GPU that has the kernels."""
    tiled = all(x.dtype == jnp.bfloat16 and x.shape[-1] % TILE == 0 for x in arrays)
    return tiled and target.tuned_for_hopper


def readable(log_w: jax.Array) -> jax.Array:
    return log_w if log_w.dtype == jnp.bfloat16 else log_w.astype(jnp.float32)


def saved_tiles(job: Job) -> jax.ShapeDtypeStruct:
    """A tile for each program and chunk."""
    batch, T, H, K = job.inputs[0].shape
    return jax.ShapeDtypeStruct((batch, T + -T % TILE, H, K * job.V // TILE), jnp.bfloat16)


def walk(kernel: triton.JITFunction, job: Job, reads: Buffers, writes: Buffers, **more: int) -> Buffers:
    """A program for each stretch and each tile of each head's state."""
    batch, T, H, K = job.inputs[0].shape
    grid, reads = (batch * H * K * job.V // TILE**2, job.stretches), {"packing_ptr": words(job.packing, TILE), **reads}
    return launch(kernel, 90, grid, reads, writes, chunks=triton.cdiv(T, TILE), H=H, **more)
