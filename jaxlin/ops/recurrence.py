"""The way from a recurrence's checked arguments to its back end."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlin import device, sharding, time_axis
from jaxlin.ops import checks, options
from jaxlin.ops.scale import scaled
from jaxlin.packing import Packing, pack
from jaxlin.sharding import vary_like

MAX_K, MAX_V = 256, 512
MAX_CHANNELS = 2**22  # the kernels count the elements within a chunk, and within its shares, in 32 bits


def run(
    op: str,
    sequences: dict[str, jax.Array],
    parameters: tuple[jax.Array, ...],
    scale: ArrayLike,
    common: dict[str, jax.Array],
    time_axis_name: str | None,
    implementation: options.Implementation | None,
) -> tuple[jax.Array, jax.Array]:
    """The back end gets `sequences`, the query first, and then `parameters`, repeated for each row."""
    checks.scalar(op, "scale", scale)
    implementation = options.implementation(op, implementation, sequences, too_large(sequences["k"], sequences["v"]))
    factor = None if isinstance(scale, int | float) and scale == 1 else scale
    target = options.target(op, implementation, time_axis_name)
    return _run(op, tuple(sequences), sequences, parameters, factor, common, target)


def too_large(k: jax.Array | jax.ShapeDtypeStruct, v: jax.Array | jax.ShapeDtypeStruct) -> str | None:
    """The limit of the kernels that these arrays pass, if any."""
    (T, H, K), V = k.shape[-3:], v.shape[-1]
    limits = [
        (K <= MAX_K, f"K <= {MAX_K}, got k with K = {K}"),
        (V <= MAX_V, f"V <= {MAX_V}, got v with V = {V}"),
        (H * max(K, V) < MAX_CHANNELS, f"H * max(K, V) < {MAX_CHANNELS}, got {H * max(K, V)}"),
        (T < options.MAX_T, f"T < {options.MAX_T}, got {T}"),
    ]
    return next((limit for holds, limit in limits if not holds), None)


@functools.partial(jax.jit, static_argnames=("op", "order", "target"))
def _run(
    op: str,
    order: tuple[str, ...],
    sequences: dict[str, jax.Array],
    parameters: tuple[jax.Array, ...],
    scale: jax.Array | None,
    common: dict[str, jax.Array],
    target: device.Target,
) -> tuple[jax.Array, jax.Array]:
    (*tokens, H, K), V = sequences["k"].shape, sequences["v"].shape[-1]
    common = options.broadcast(op, common, tuple(tokens), H=H, K=K, V=V)
    axes = "...th-", tuple("h-"[: x.ndim] for x in parameters), "", options.axes(common, state="...h--")
    local = functools.partial(_run_locally, op, order)
    return sharding.on_shards(local, target, axes, ("...th-", "...h--"), sequences, parameters, scale, common)


def _run_locally(
    op: str,
    order: tuple[str, ...],
    target: device.Target,
    sequences: dict[str, jax.Array],
    parameters: tuple[jax.Array, ...],
    scale: jax.Array | None,
    common: dict[str, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    (query, *others), v, axis = (sequences[name] for name in order), sequences["v"], target.time_axis_name
    dtype, in_jax = options.state_dtype(sequences.values()), target.in_jax
    packing = pack(common, axis)
    zeros = jnp.zeros((*v.shape[:-3], *query.shape[-2:], v.shape[-1]), dtype)
    state = common.get("initial_state", zeros).astype(dtype)
    if query.size == 0 or v.size == 0:
        return jnp.zeros_like(v), state
    inputs = (query, *others, *(jax.lax.broadcast(x.astype(dtype), v.shape[:-3]) for x in parameters))
    state = state if axis is None else time_axis.on_first_device(state, axis)
    operands = inputs, state, packing, None if scale is None else scale.astype(dtype)
    (inputs, state, packing, scale), backend = vary_like(operands, operands), options.backend(op, target)
    if in_jax and axis is not None:  # the kernels do this within their passes, where the gradient costs less
        M, N = _map(backend, inputs, order, state, packing), backend(inputs, state, packing)[1]
        state += time_axis.incoming(M, N, axis)
    if scale is not None:
        wide = in_jax or any(x.dtype == dtype for name, x in sequences.items() if name != "log_w")
        backend = functools.partial(scaled, backend, scale, dtype if wide else query.dtype, axis)
    out, state = backend(inputs, state if in_jax or "initial_state" in common else None, packing)
    out, state = options.savable(target, (out.astype(v.dtype), state))
    return out, state if axis is None else time_axis.from_last_device(state, axis)


def _map(
    backend: Callable[..., Any],
    inputs: tuple[jax.Array, ...],
    order: tuple[str, ...],
    state: jax.Array,
    packing: Packing | None,
) -> jax.Array:
    """The M of time_axis.py: what becomes of the identity without values. It is diagonal unless `a` reads the state."""
    width, n = state.shape[-2] if "a" in order else 1, order.index("v")
    values = jnp.zeros((*inputs[n].shape[:-1], width), state.dtype)
    operands = (*inputs[:n], values, *inputs[n + 1 :]), time_axis.identity((*state.shape[:-1], width), state.dtype)
    return backend(*vary_like(operands, state), packing)[1]
