"""Packing as the kernels read it: one word for each token. kernels/packing.py defines its fields."""

import jax
import jax.numpy as jnp

from jaxlin.kernels.packing import CHUNK_DELETES, CHUNK_RESETS, DELETED, LAST_SHIFT
from jaxlin.packing import Packing


def words(packing: Packing | None, chunk: int) -> jax.Array | None:
    """int32 [batch, chunks, chunk] from a packing of [batch, T]."""
    if packing is None:
        return None
    batch, T = packing.mask.shape
    resets, deleted = (
        jnp.pad(x, ((0, 0), (0, -T % chunk))).reshape(batch, -1, 1, chunk) for x in (packing.resets, ~packing.mask)
    )
    j = jnp.arange(chunk, dtype=jnp.int32)[None, None, None]
    i = j.mT
    opened = jnp.where(resets & (j <= i), j + 1, 0).max(-1)
    last = jnp.where(resets & (j > i), j, chunk).min(-1) - 1
    word = opened | last << LAST_SHIFT.value
    for flag, condition in (
        (DELETED, deleted[:, :, 0]),
        (CHUNK_RESETS, resets.any(-1)),
        (CHUNK_DELETES, deleted.any(-1)),
    ):
        word |= condition.astype(jnp.int32) * flag.value
    return word
