"""Packing, in the one form that every back end takes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlin import sharding, time_axis


class Packing(NamedTuple):
    """Two bool arrays [..., T]. A masked token is never a reset.

    With `cu_seqlens`, states have an axis of documents, and the tokens that are in none are masked.
    """

    resets: jax.Array
    mask: jax.Array
    cu_seqlens: jax.Array | None = None


def pack(options: dict[str, jax.Array], time_axis_name: str | None) -> Packing | None:
    """Settle an op's packing options, which have the same leading axes, as if the masked tokens were deleted."""
    resets, ids, mask = (options.get(name) for name in ("resets", "segment_ids", "mask"))
    if ids is not None:
        previous, exists = (
            _previous(ids, mask) if time_axis_name is None else _previous_across(ids, mask, time_axis_name)
        )
        resets = exists & (ids != previous)
        if "initial_segment_id" in options:
            resets |= ~exists & _differ(ids, options["initial_segment_id"][..., None])
    if mask is None:
        packing = None if resets is None else Packing(resets, jnp.ones_like(resets))
    else:
        packing = Packing(jnp.zeros_like(mask) if resets is None else resets & mask, mask, options.get("cu_seqlens"))
    return jax.lax.optimization_barrier(packing)  # XLA would spend seconds on folding whatever is constant


def unmasked_before(mask: jax.Array) -> jax.Array:
    """For each of T + 1 places, the last unmasked token before it, or -1."""
    places = jnp.where(mask, jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - 1), -1)
    return jax.lax.cummax(jnp.pad(places, [*[(0, 0)] * (mask.ndim - 1), (1, 0)], constant_values=-1), mask.ndim - 1)


def _previous(ids: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """For each token, the id of the unmasked token before it, and whether there is one."""
    if mask is None:
        places = jax.lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
        return jnp.concatenate([ids[..., :1], ids[..., :-1]], -1), places > 0
    places = unmasked_before(mask)[..., :-1]
    return jnp.take_along_axis(ids, jnp.maximum(places, 0), -1), places >= 0


def _previous_across(ids: jax.Array, mask: jax.Array | None, name: str) -> tuple[jax.Array, jax.Array]:
    """`_previous`, with the earlier devices' last unmasked token put in front, if there is one."""
    mask = jnp.ones_like(ids, bool) if mask is None else mask
    if ids.size == 0:
        return ids, mask
    tokens = sharding.stack([ids, jnp.ones_like(ids)], -1)
    before, found = jnp.unstack(
        time_axis.token_before(tokens, mask, 0 * tokens[..., 0, :], name)[..., None, :], axis=-1
    )
    previous, exists = _previous(jnp.concatenate([before, ids], -1), jnp.concatenate([found == 1, mask], -1))
    return previous[..., 1:], exists[..., 1:]


def _differ(x: jax.Array, y: jax.Array) -> jax.Array:
    """x != y for any two integer dtypes. Promotion would wrap where none holds both, as with int32 and uint32."""
    return (x != y.astype(x.dtype)) | (x.astype(y.dtype) != y) | ((x < 0) != (y < 0))


def zero_masked(x: jax.Array, packing: Packing | None) -> jax.Array:
    """x [..., T, H, ...] with its masked tokens zeroed. A token of zeros leaves the state alone and outputs 0."""
    return x if packing is None else jnp.where(jnp.expand_dims(packing.mask, range(packing.mask.ndim, x.ndim)), x, 0)
