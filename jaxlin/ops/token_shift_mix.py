"""The token-shift op."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlin import device, sharding, time_axis
from jaxlin.ops import checks, options
from jaxlin.packing import pack
from jaxlin.sharding import vary_like

OP = "token_shift_mix"


def token_shift_mix(
    x: ArrayLike,
    mix: ArrayLike,
    *,
    delta: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_segment_id: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: options.Implementation | None = None,
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """RWKV's token shift: M mixtures of each token with the one before it.

    Args:
        x: tokens, [..., T, C].
        mix: the weights, [M, C].
        delta: [..., T, C]. By default the previous token minus x.
        initial_state: the token before the first, [..., C], broadcast over the leading axes. Zeros by default.
        resets, segment_ids, initial_segment_id, mask, time_axis_name, implementation: as in `rwkv7`. The token
            before a reset counts as zeros.

    Returns:
        The M arrays `x + delta * mix[m]` in x's dtype, and the last unmasked token [..., C] in float32.
    """
    x, mix = checks.array(OP, "x", x, "float"), checks.array(OP, "mix", mix, "float")
    if x.ndim < 2:
        raise ValueError(f"{OP}: x must have shape [..., T, C], got {x.shape}. Use x[None] for one token.")
    if mix.shape[1:] != x.shape[-1:] or len(mix) == 0:
        raise ValueError(
            f"{OP}: mix must have shape [M, C] = (M >= 1, {x.shape[-1]}), got {mix.shape}. Stack the rows."
        )
    arrays = {"x": x}
    if delta is not None:
        arrays["delta"] = delta = checks.array(OP, "delta", delta, "float")
        if delta.shape != x.shape:
            raise ValueError(f"{OP}: delta must have x's shape {x.shape}, got {delta.shape}. It does not broadcast.")
    too_large = f"T < {options.MAX_T}, got {x.shape[-2]}" if x.shape[-2] >= options.MAX_T else None
    implementation = options.implementation(OP, implementation, arrays, too_large)
    common = options.given(OP, initial_state, resets, segment_ids, mask, initial_segment_id)
    return _run(tuple(arrays.values()), mix, common, options.target(OP, implementation, time_axis_name))


@functools.partial(jax.jit, static_argnames="target")
def _run(
    sequences: tuple[jax.Array, ...], mix: jax.Array, common: dict[str, jax.Array], target: device.Target
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    common = options.broadcast(OP, common, sequences[0].shape[:-1], C=mix.shape[1])
    axes = "...th", "-h", options.axes(common, state="...h")
    return sharding.on_shards(_run_locally, target, axes, ("...th", "...h"), sequences, mix, common)


def _run_locally(
    target: device.Target, sequences: tuple[jax.Array, ...], mix: jax.Array, common: dict[str, jax.Array]
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    x, dtype, axis = sequences[0], options.state_dtype(sequences), target.time_axis_name
    packing = pack(common, axis)
    state = common.get("initial_state", jnp.zeros((*x.shape[:-2], x.shape[-1]))).astype(dtype)
    if x.size == 0:
        return (x,) * len(mix), state
    if axis is not None:
        state = time_axis.token_before(x, common.get("mask"), state, axis)
    # The back ends see the channels as one head: (x, mix) or (x, mix, delta), with sequences of [..., T, 1, C].
    first, *delta = (y[..., None, :] for y in sequences)
    operands = ((first, jax.lax.broadcast(mix.astype(dtype), x.shape[:-2]), *delta), state, packing)
    mixed, state = options.backend(OP, target)(*vary_like(operands, operands))
    mixed, state = options.savable(target, (tuple(y[..., 0, :].astype(x.dtype) for y in mixed), state))
    return mixed, state if axis is None else time_axis.from_last_device(state, axis)
