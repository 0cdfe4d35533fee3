"""The way from a recurrence's checked arguments to its back end."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlin import device
from jaxlin.ops import checks, options
from jaxlin.packing import zero_masked
from jaxlin.sharding import vary_like

MAX_K, MAX_V = 256, 512
MAX_CHANNELS = 2**25  # the kernels count the elements within a chunk in 32 bits


def run(
    op: str,
    sequences: dict[str, jax.Array],
    parameters: tuple[jax.Array, ...],
    scale: ArrayLike,
    common: dict[str, jax.Array],
    implementation: options.Implementation | None,
) -> tuple[jax.Array, jax.Array]:
    """The back end gets `sequences`, the query first, and then `parameters`, repeated for each row."""
    checks.scalar(op, "scale", scale)
    implementation = options.implementation(op, implementation, sequences, _too_large(sequences["k"], sequences["v"]))
    factor = None if isinstance(scale, int | float) and scale == 1 else scale
    return _run(
        op, tuple(sequences), sequences, parameters, factor, common, implementation, device.compute_capability()
    )


def _too_large(k: jax.Array, v: jax.Array) -> str | None:
    (T, H, K), V = k.shape[-3:], v.shape[-1]
    limits = [
        (K <= MAX_K, f"K <= {MAX_K}, got k with K = {K}"),
        (V <= MAX_V, f"V <= {MAX_V}, got v with V = {V}"),
        (H * max(K, V) < MAX_CHANNELS, f"H * max(K, V) < {MAX_CHANNELS}, got {H * max(K, V)}"),
        (T < options.MAX_T, f"T < {options.MAX_T}, got {T}"),
    ]
    return next((limit for holds, limit in limits if not holds), None)


@functools.partial(jax.jit, static_argnames=("op", "order", "implementation", "compute_capability"))
def _run(
    op: str,
    order: tuple[str, ...],
    sequences: dict[str, jax.Array],
    parameters: tuple[jax.Array, ...],
    scale: jax.Array | None,
    common: dict[str, jax.Array],
    implementation: options.Implementation,
    compute_capability: int,
) -> tuple[jax.Array, jax.Array]:
    (query, *others), v = (sequences[name] for name in order), sequences["v"]
    (H, K), V = query.shape[-2:], v.shape[-1]
    state, packing = options.settle(op, common, v.shape[:-2], options.state_dtype(sequences.values()), H=H, K=K, V=V)
    if query.size == 0 or v.size == 0:
        return jnp.zeros_like(v), state
    if scale is not None:
        # Scaling the query, not the output, keeps a float16 output from overflowing before it is scaled down.
        scaled = zero_masked(query, packing).astype(state.dtype) * scale.astype(state.dtype)
        query = scaled if implementation in options.IN_JAX else scaled.astype(query.dtype)
    for_each_row = (jax.lax.broadcast(x.astype(state.dtype), v.shape[:-3]) for x in parameters)
    operands = ((query, *others, *for_each_row), state, packing)
    backend = options.backend(op, implementation, compute_capability, "initial_state" in common)
    out, state = backend(*vary_like(operands, operands))
    return out.astype(v.dtype), state
