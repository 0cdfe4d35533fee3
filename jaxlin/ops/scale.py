"""A recurrence's `scale`, for back ends that have none. out_t is linear in the query r_t, so either can take it.

The kernels hold the query, the output and their gradients in the inputs' dtypes. In float16, each must stay in range
where the scaled results do.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlin.kernels.plans import Arrays
from jaxlin.ops.backends import Backend
from jaxlin.packing import Packing, zero_masked
from jaxlin.sharding import vary_like
from jaxlin.triton.derivatives import reverse_only

type Results = tuple[jax.Array, jax.Array]

FLOAT16 = jnp.finfo(jnp.float16)


def scaled(
    backend: Backend,
    name: str,
    scale: jax.Array,
    dtype: DTypeLike,
    time_axis_name: str | None,
    inputs: Arrays,
    state: jax.Array | None,
    packing: Packing | None,
) -> Results:
    """`backend(inputs, state, packing)` with its output scaled. It gets the query, which has this name, in `dtype`."""
    query = zero_masked(inputs[name], packing)
    if dtype != jnp.float16:
        return backend({**inputs, name: _times(query, scale, dtype)}, state, packing)
    # Each token's query takes as much of the scale as leaves its largest element a normal number.
    largest = jnp.float32(abs(query).max(-1, keepdims=True))
    factor = jnp.clip(abs(scale), jnp.minimum(float(FLOAT16.tiny) / largest, 1), float(FLOAT16.max) / largest)
    factor, operands = vary_like(jax.lax.stop_gradient(factor), query), reverse_only(({**inputs, name: query}, state))
    out, last = _in_float16(backend, name, time_axis_name, factor, *operands, packing)
    return zero_masked(_times(out, scale / factor, out.dtype), packing), last


@jax.custom_batching.custom_vmap
def _anywhere(x: jax.Array) -> jax.Array:
    """In any row of a `vmap` too. A `cond` on a mapped condition would run both of its branches."""
    return x.any()


_anywhere.def_vmap(lambda _, __, x: (_anywhere(x), False))


def _times(x: jax.Array, factor: jax.Array, dtype: DTypeLike) -> jax.Array:
    return (x.astype(factor.dtype) * factor).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _in_float16(backend: Backend, name: str, _: str | None, factor: jax.Array, inputs: Any, *others: Any) -> Results:
    return backend(inputs | {name: _times(inputs[name], factor, jnp.float16)}, *others)


def _forward(
    backend: Backend, name: str, _: str | None, factor: jax.Array, inputs: Any, state: Any, packing: Any
) -> tuple[Results, Any]:
    inputs = inputs | {name: _times(inputs[name], factor, jnp.float16)}
    results, pull = jax.vjp(lambda inputs, state: backend(inputs, state, packing), inputs, state)
    return results, (pull, factor)


def _backward(_: Backend, name: str, time_axis_name: str | None, residuals: Any, cotangents: Results) -> Any:
    """The kernels give the query's gradient over `factor`. If that overflows, run them again on dout times `factor`.

    Doing so always would lose the other gradients' small values instead.
    """
    (pull, factor), (dout, dlast) = residuals, cotangents
    gradients, dstate = pull(cotangents)
    dquery = _times(gradients[name], factor, jnp.float16)

    def again() -> jax.Array:
        direct = pull((_times(dout, jnp.minimum(factor, 1), dout.dtype), dlast))[0][name]
        return jax.lax.select(jnp.isfinite(dquery) | (factor >= 1), dquery, direct)

    overflowed = _anywhere(~jnp.isfinite(dquery))
    if time_axis_name is not None:  # the kernels' pass exchanges states, so all devices run it or none
        overflowed = jax.lax.pmax(jnp.int32(overflowed), tuple(jax.sharding.get_abstract_mesh().manual_axes)) > 0
    return None, gradients | {name: jax.lax.cond(overflowed, again, lambda: dquery)}, dstate, None


_in_float16.defvjp(_forward, _backward)
