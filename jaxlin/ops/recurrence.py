"""The way from a recurrence's checked arguments to its back end."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlin import device, documents, sharding, time_axis
from jaxlin.kernels.arrays import identity
from jaxlin.kernels.plans import Arrays
from jaxlin.kernels.recurrences import Recurrence
from jaxlin.ops import backends, checks, options
from jaxlin.ops.scale import scaled
from jaxlin.packing import pack
from jaxlin.sharding import vary_like

MAX_K, MAX_V = 256, 512
MAX_DOCUMENTS = 65535  # in a row: the limit of a grid's second axis
MAX_CHANNELS = 2**22  # the kernels count the elements within a chunk, and within its partial sums, in 32 bits


def run(
    declared: Recurrence,
    sequences: dict[str, jax.Array],
    parameters: dict[str, ArrayLike],
    scale: ArrayLike,
    common: dict[str, jax.Array],
    time_axis_name: str | None,
    implementation: options.Implementation | None,
) -> tuple[jax.Array, jax.Array]:
    """`sequences` come from `checks.sequences`, and `common` from `options.given`."""
    op, k, v = declared.name, sequences["k"], sequences["v"]
    sizes = {"H": v.shape[-2], "K": k.shape[-1], "V": v.shape[-1]}
    checked = {
        name: checks.parameter(op, name, parameters[name], **{axis: sizes[axis] for axis in axes})
        for name, axes in declared.parameters.items()
    }
    checks.scalar(op, "scale", scale)
    limit = too_large(k, v, common.get("cu_seqlens"))
    target = options.target(op, options.implementation(op, implementation, sequences, limit), time_axis_name)
    return _run(
        declared, target, sequences, checked, None if isinstance(scale, int | float) and scale == 1 else scale, common
    )


def head_scales(op: str, scale: ArrayLike | None, sequences: dict[str, jax.Array]) -> jax.Array:
    """The parameter `scale` [H], for the recurrences that declare one. It is K ** -0.5 by default."""
    scale = max(sequences["k"].shape[-1], 1) ** -0.5 if scale is None else scale
    checks.scalar(op, "scale", scale)
    return jnp.full(sequences["v"].shape[-2], scale, float)


def too_large(
    k: jax.Array | jax.ShapeDtypeStruct, v: jax.Array | jax.ShapeDtypeStruct, cu_seqlens: jax.Array | None
) -> str | None:
    """The limit of the kernels that these arrays pass, if any."""
    (T, H, V), K = v.shape[-3:], k.shape[-1]
    N = 0 if cu_seqlens is None else cu_seqlens.shape[-1] - 1
    limits = [
        (K <= MAX_K, f"K <= {MAX_K}, got k with K = {K}"),
        (V <= MAX_V, f"V <= {MAX_V}, got v with V = {V}"),
        (H * max(K, V) < MAX_CHANNELS, f"H * max(K, V) < {MAX_CHANNELS}, got {H * max(K, V)}"),
        (T < options.MAX_T, f"T < {options.MAX_T}, got {T}"),
        (N <= MAX_DOCUMENTS, f"N <= {MAX_DOCUMENTS}, got cu_seqlens with N = {N}"),
    ]
    return next((limit for holds, limit in limits if not holds), None)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    declared: Recurrence,
    target: device.Target,
    sequences: Arrays,
    parameters: Arrays,
    scale: jax.Array | None,
    common: dict[str, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    *tokens, H, V = sequences["v"].shape
    common = options.broadcast(declared.name, common, tuple(tokens), H=H, K=sequences["k"].shape[-1], V=V)
    timed = {name: f"...T{axes}" for name, axes in declared.sequences.items()}
    axes = timed, declared.parameters, "", options.axes(common, "HKV")
    local, results = functools.partial(_locally, declared), ("...THV", options.state_axes(common, "HKV"))
    return sharding.on_shards(local, target, axes, results, sequences, parameters, scale, common)()


def _locally(
    declared: Recurrence,
    target: device.Target,
    sequences: Arrays,
    parameters: Arrays,
    scale: jax.Array | None,
    common: dict[str, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """On one device's shards. The back end gets the parameters repeated for each row."""
    query, v, axis = sequences[declared.query], sequences["v"], target.time_axis_name
    (*lead, _, H, V), K, dtype = v.shape, query.shape[-1], options.state_dtype(sequences.values())
    packing = pack(documents.masked(common, v.shape[-3]), axis)
    zeros = jnp.zeros((*options.state_lead(common, v.shape[:-2]), H, K, V), dtype)
    state = common.get("initial_state", zeros).astype(dtype)
    if query.size == 0 or v.size == 0:
        return jnp.zeros_like(v), state
    inputs = {**sequences, **{name: jax.lax.broadcast(x.astype(dtype), lead) for name, x in parameters.items()}}
    state = state if axis is None else time_axis.on_first_device(state, axis)
    operands = inputs, state, packing, None if scale is None else scale.astype(dtype)
    inputs, state, packing, scale = vary_like(operands, (operands, common))
    backend = backends.recurrence(declared, target)
    if target.in_jax and axis is not None:  # the kernels' plans have this step, where its gradient costs less
        width = K if declared.low_rank else 1
        no_values = inputs | {"v": jnp.zeros((*v.shape[:-1], width), dtype)}
        M = backend(*vary_like((no_values, identity(jnp, (*lead, H, K, width), dtype)), state), packing)[1]
        state = time_axis.entering(M, backend(inputs, state, packing)[1], state, axis)
    if scale is not None:
        wide = target.in_jax or any(x.dtype == dtype for name, x in sequences.items() if name != "log_w")
        backend = functools.partial(scaled, backend, declared.query, scale, dtype if wide else query.dtype, axis)
    out, state = backend(inputs, state if target.in_jax or "initial_state" in common else None, packing)
    out, state = backends.savable(target, (out.astype(v.dtype), state))
    return out, state if axis is None else time_axis.from_last_device(state, axis)
