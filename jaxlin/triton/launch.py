"""Running a plan. This is the one place that launches kernels: through `jt.triton_call`, or in the interpreter."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton as jt
from jax.experimental.pallas import run_state

from jaxlin import time_axis
from jaxlin.device import NO_GPU, PTX_VERSIONS, Target
from jaxlin.kernels.hopper import descriptors
from jaxlin.kernels.plans import Arrays, Buffer, Compute, Exchange, Launch, Plan
from jaxlin.sharding import vary_like
from jaxlin.triton import patches  # noqa: F401
from jaxlin.triton.compiling import Together
from jaxlin.triton.interpreter import interpret


def execute(plan: Plan, given: Arrays, target: Target, together: Together, name: Hashable) -> Arrays:
    """The arrays after the plan's steps. `name` tells this pass from the others that are compiled `together`."""
    arrays, capability = together.begin(name, given), target.gpu.compute_capability
    for step in plan:
        if isinstance(step, Compute):
            arrays |= step.result(jnp, arrays)
        elif isinstance(step, Exchange):
            assert target.time_axis_name is not None
            M, N, state = arrays[step.M], arrays[step.N], arrays.get(step.state)
            arrays[step.state] = time_axis.entering(M, N, state, target.time_axis_name, step.reverse)
        else:
            buffers, reads = {key: x for key, x in step.writes.items() if x}, step.operands(arrays)
            writes = vary_like(jax.tree.map(functools.partial(_allocated, arrays, capability), buffers), given)
            if capability == NO_GPU:
                written = vary_like(interpret(step, reads, writes), given)
            else:
                run = functools.partial(_launch, step, capability)
                together.note(name, step, capability, run, reads, writes)
                written = jax.tree.map(_unfused, run(reads, writes))
            arrays |= {x.name: y for x, y in zip(jax.tree.leaves(buffers), jax.tree.leaves(written), strict=True)}
    return arrays


def _launch(launch: Launch, capability: int, reads: dict[str, Any], writes: dict[str, Any]) -> dict[str, Any]:
    def descriptor(x: jax.Array) -> jt.TensorDescriptor:
        return jt.TensorDescriptor(x, *descriptors.form(x.shape, x.dtype.itemsize, launch.ragged))

    # Unlike `jax.new_ref`, `run_state` leaves no effect behind, which a partitioned call could not lower.
    @run_state
    def call(refs: dict[str, Any]) -> None:
        jt.triton_call(
            kernel=launch.kernel,
            name=launch.kernel.__name__,
            out_type=(),
            grid=launch.grid,
            num_warps=launch.warps,
            num_stages=launch.stages,
            compute_capability=capability,
            backend_options={"ptx_version": PTX_VERSIONS[capability], "enable_fp_fusion": True},
            **{name: x if "_ptr" in name else jax.tree.map(descriptor, x) for name, x in (reads | refs).items()},
            **launch.scalars,
        )

    return call(writes)


def _allocated(arrays: Arrays, capability: int, buffer: Buffer) -> jax.Array:
    if buffer.start is not None:
        start = arrays.get(buffer.start)
        return _unfused(jnp.zeros(buffer.shape, buffer.dtype) if start is None else start)
    if capability == NO_GPU:  # an element that is left unwritten then shows
        return jnp.full(buffer.shape, jnp.nan, buffer.dtype)
    return jax.lax.empty(buffer.shape, buffer.dtype)


def _unfused(x: jax.Array) -> jax.Array:
    """Keep XLA from fusing a slice, as `scan` makes, into a buffer that a kernel writes in place.

    It would give the operand and the result different memory, and the result would never be written.
    """
    return jax.lax.optimization_barrier(x)
