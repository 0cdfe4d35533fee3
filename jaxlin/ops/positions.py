"""Where tokens stand in their documents, under the ops' options. Only the layers call this."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxlin import device, documents, sharding, time_axis
from jaxlin.ops import checks, options
from jaxlin.packing import Packing, pack, unmasked_before


def positions(
    op: str,
    x: jax.Array,
    before: jax.Array | None,
    *,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_segment_id: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: options.Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """For x [..., T, C], how many tokens each one's document has up to and with it, and the last of these counts.

    `before` [...] counts those of earlier calls. All are uint32.
    """
    common = options.given(op, None, resets, segment_ids, mask, initial_segment_id, cu_seqlens)
    common = options.broadcast(op, common, x.shape[:-1])
    if before is not None:
        options.check_document_is_known(op, common)
    before = jnp.broadcast_to(jnp.uint32(0 if before is None else before), options.state_lead(common, x.shape[:-1]))
    target, axes = (
        options.target(op, "xla", time_axis_name),
        ("...TH", options.state_axes(common), options.axes(common)),
    )
    return sharding.on_shards(_count, target, axes, ("...T", axes[1]), x, before, common)()


def _count(
    target: device.Target, x: jax.Array, before: jax.Array, common: dict[str, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    if "cu_seqlens" in common:
        return documents.counts(common["cu_seqlens"], documents.masked(common, x.shape[-2])["mask"], before)
    axis, everywhere = target.time_axis_name, jnp.ones(x.shape[:-1], bool)
    resets, mask, _ = pack(common, axis) or Packing(~everywhere, everywhere)
    counts = jnp.cumsum(mask, -1, jnp.uint32)
    starts = jax.lax.cummax(jnp.where(resets, counts, 0), counts.ndim - 1)  # the count at the last reset, or 0
    # These tokens map the count before them to M count + N, as in time_axis.py.
    M, N = jnp.uint32(~resets.any(-1)), mask.sum(-1, jnp.uint32) - jnp.maximum(starts.max(-1, initial=0), 1) + 1
    if axis is not None:
        before = time_axis.on_first_device(before, axis)
        before = time_axis.entering(M[..., None], (M * before + N)[..., None], before[..., None], axis)[..., 0]
    last = M * before + N
    counts = jnp.where(starts == 0, before[..., None] + counts, counts - starts + 1)
    return counts, last if axis is None else time_axis.from_last_device(last, axis)


def last_segment_id(
    op: str,
    x: jax.Array,
    initial_segment_id: ArrayLike | None,
    *,
    segment_ids: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
) -> jax.Array | None:
    """For x [..., T, C], the next call's `initial_segment_id` [...]: the id of each row's last unmasked token.

    A row without one keeps the given id, or gets 0. Without `segment_ids`, the given id comes back, None included.
    """
    if segment_ids is None:
        return None if initial_segment_id is None else checks.array(op, "initial_segment_id", initial_segment_id, "int")
    common = options.broadcast(op, options.given(op, None, None, segment_ids, mask, initial_segment_id), x.shape[:-1])
    ids = {name: y for name, y in common.items() if name != "mask"}
    common |= jax.tree.map(lambda y: y.astype(_holding(op, [each.dtype for each in ids.values()])), ids)
    target = options.target(op, "xla", time_axis_name)
    return sharding.on_shards(_last, target, ("...TH", options.axes(common)), "...", x, common)()


def _holding(op: str, dtypes: list[jnp.dtype]) -> DTypeLike:
    """The first dtype that holds all of these. It has 32 bits or more, so that a state's type stays as it is."""
    for dtype in map(jax.dtypes.canonicalize_dtype, (jnp.int32, jnp.uint32, jnp.int64, jnp.uint64)):
        if all(jnp.iinfo(dtype).min <= x.min and x.max <= jnp.iinfo(dtype).max for x in map(jnp.iinfo, dtypes)):
            return dtype
    raise TypeError(
        f"{op}: expected segment_ids with the dtype of the state's id, {dtypes[1]}, got {dtypes[0]}. No dtype holds "
        "both, so convert one with .astype."
    )


def _last(target: device.Target, _: jax.Array, common: dict[str, jax.Array]) -> jax.Array:
    ids, axis = common["segment_ids"], target.time_axis_name
    initial = common.get("initial_segment_id", jnp.zeros(ids.shape[:-1], ids.dtype))
    if ids.size == 0:
        return initial
    place = unmasked_before(common.get("mask", jnp.ones_like(ids, bool)))[..., -1]
    found, last = place >= 0, jnp.take_along_axis(ids, jnp.maximum(place, 0)[..., None], -1)[..., 0]
    if axis is not None:
        here = jax.lax.axis_index(axis)
        holder = jax.lax.pmax(jnp.where(found, here, -1), axis)
        found, last = holder >= 0, jax.lax.psum(jnp.where(holder == here, last, 0), axis)
    return jnp.where(found, last, initial)
