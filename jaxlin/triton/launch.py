"""The one place that launches kernels: on a GPU through `jt.triton_call`, or in the interpreter."""

import functools
from typing import Any

import jax
import jax_triton as jt
import triton
from jax.experimental.pallas import run_state

from jaxlin.device import NO_GPU, PTX_VERSIONS
from jaxlin.kernels.hopper.tiles import SIZE, shared_layout
from jaxlin.sharding import vary_like
from jaxlin.triton import compiling, mends  # noqa: F401
from jaxlin.triton.interpreter import interpret

type Buffers = dict[str, Any]


def launch(
    kernel: triton.JITFunction,
    compute_capability: int,
    grid: tuple[int, ...],
    reads: Buffers,
    writes: Buffers,
    warps: int = 4,
    stages: int = 1,
    **scalars: Any,
) -> Buffers:
    """Run `kernel` on a grid, binding its arguments by name, and return what it wrote.

    `reads` holds arrays. `writes` holds arrays to update and `ShapeDtypeStruct`s to fill. Each entry may also be a
    tuple of them, or None. Names with `_ptr` become pointers; the others become Hopper descriptors.
    """
    if compute_capability == NO_GPU:
        return vary_like(interpret(kernel, grid, reads, writes, scalars), reads)

    def call(reads: Buffers, refs: Buffers) -> None:
        buffers = {name: x if "_ptr" in name else jax.tree.map(_descriptor, x) for name, x in (reads | refs).items()}
        jt.triton_call(
            kernel=kernel,
            name=kernel.__name__,
            out_type=(),
            grid=grid,
            num_warps=warps,
            num_stages=stages,
            compute_capability=compute_capability,
            backend_options={"ptx_version": PTX_VERSIONS[compute_capability], "enable_fp_fusion": True},
            **buffers,
            **scalars,
        )

    def run(reads: Buffers, writes: Buffers) -> Buffers:
        # Unlike `jax.new_ref`, `run_state` leaves no effect behind, which a partitioned call could not lower.
        return run_state(functools.partial(call, reads))(writes)

    constants = tuple(x if name.isupper() else x == 1 for name, x in scalars.items())  # Triton compiles a 1 in
    compiling.note((kernel, compute_capability, warps, stages, constants), run, reads, writes)
    return jax.tree.map(_unfused, run(reads, vary_like(jax.tree.map(_buffer, writes), reads)))


def like(*arrays: jax.Array) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Buffers for a kernel to fill."""
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def _buffer(x: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    return _unfused(x) if isinstance(x, jax.Array) else jax.lax.empty(x.shape, x.dtype)


def _unfused(x: jax.Array) -> jax.Array:
    """Keep XLA from fusing a slice, as `scan` makes, into a buffer that a kernel writes in place.

    It would give the operand and the result different memory, and the result would never be written.
    """
    return jax.lax.optimization_barrier(x)


def _descriptor(x: jax.Array) -> jt.TensorDescriptor:
    """[rows, T, H, width] or [rows, T, width], in tiles."""
    block = (1, SIZE.value, *[1] * (x.ndim - 3), SIZE.value)
    return jt.TensorDescriptor.from_array(x, block, shared_layout(8 * x.dtype.itemsize, x.ndim))
