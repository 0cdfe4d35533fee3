"""A recurrence's `scale`, for back ends that have none. out_t is linear in the query r_t, so either can take it.

The kernels hold the query, the output and their gradients in the inputs' dtypes. In float16, each must stay in range
where the scaled results do.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlin.packing import Packing, zero_masked
from jaxlin.sharding import vary_like
from jaxlin.triton.derivatives import reverse_only

type Results = tuple[jax.Array, jax.Array]
type Backend = Callable[[tuple[jax.Array, ...], jax.Array | None, Packing | None], Results]

FLOAT16 = jnp.finfo(jnp.float16)


def scaled(
    backend: Backend,
    scale: jax.Array,
    dtype: DTypeLike,
    time_axis_name: str | None,
    inputs: tuple[jax.Array, ...],
    state: jax.Array | None,
    packing: Packing | None,
) -> Results:
    """`backend(inputs, state, packing)` with its output scaled. It gets the query, the first input, in `dtype`."""
    query, others = zero_masked(inputs[0], packing), inputs[1:]
    if dtype != jnp.float16:
        return backend((_times(query, scale, dtype), *others), state, packing)
    # Each token's query takes as much of the scale as leaves its largest element a normal number.
    largest = jnp.float32(abs(query).max(-1, keepdims=True))
    share = jnp.clip(abs(scale), jnp.minimum(float(FLOAT16.tiny) / largest, 1), float(FLOAT16.max) / largest)
    share = vary_like(jax.lax.stop_gradient(share), query)
    out, last = _in_float16(backend, time_axis_name, share, *reverse_only((query, others, state)), packing)
    return zero_masked(_times(out, scale / share, out.dtype), packing), last


def _times(x: jax.Array, factor: jax.Array, dtype: DTypeLike) -> jax.Array:
    return (x.astype(factor.dtype) * factor).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_float16(
    backend: Backend, _: str | None, share: jax.Array, query: jax.Array, others: Any, state: Any, packing: Any
) -> Results:
    return backend((_times(query, share, query.dtype), *others), state, packing)


def _forward(
    backend: Backend, _: str | None, share: jax.Array, query: jax.Array, others: Any, state: Any, packing: Any
) -> tuple[Results, Any]:
    inputs = _times(query, share, query.dtype), *others
    results, pull = jax.vjp(lambda inputs, state: backend(inputs, state, packing), inputs, state)
    return results, (pull, share)


def _backward(_: Backend, time_axis_name: str | None, residuals: Any, cotangents: Results) -> tuple[Any, ...]:
    """The kernels give the query's gradient over `share`. If that overflows, run them again on dout times `share`.

    Doing so always would lose the other gradients' small values instead.
    """
    (pull, share), (dout, dlast) = residuals, cotangents
    (dscaled, *dothers), dstate = pull(cotangents)
    dquery = _times(dscaled, share, dscaled.dtype)

    def again() -> jax.Array:
        (direct, *_), _ = pull((_times(dout, jnp.minimum(share, 1), dout.dtype), dlast))
        return jnp.where(jnp.isfinite(dquery) | (share >= 1), dquery, direct)

    overflowed = ~jnp.isfinite(dquery).all()
    if time_axis_name is not None:  # the kernels' pass exchanges states, so all devices run it or none
        overflowed = jax.lax.pmax(jnp.int32(overflowed), tuple(jax.sharding.get_abstract_mesh().manual_axes)) > 0
    return None, jax.lax.cond(overflowed, again, lambda: dquery), tuple(dothers), dstate, None


_in_float16.defvjp(_forward, _backward)
