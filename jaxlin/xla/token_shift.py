"""The token shift as a slice, or with packing as a gather."""

import jax
import jax.numpy as jnp

from jaxlin.kernels.plans import Arrays
from jaxlin.packing import Packing, unmasked_before, zero_masked


def token_shift_mix(
    inputs: Arrays, state: jax.Array, packing: Packing | None
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    x = zero_masked(inputs["x"], packing).astype(state.dtype)
    before = jnp.concatenate([state[..., None, None, :], x], -3)  # for each of T + 1 places, the token before it
    if packing is not None:
        before = jnp.take_along_axis(before, unmasked_before(packing.mask)[..., None, None] + 1, -3)
    previous, last = before[..., :-1, :, :], before[..., -1, 0, :]
    if packing is not None:
        previous = jnp.where(packing.resets[..., None, None], 0, previous)
    delta = zero_masked(inputs["delta"], packing).astype(state.dtype) if "delta" in inputs else previous - x
    return tuple(x + delta * row[..., None, None, :] for row in jnp.unstack(inputs["mix"], axis=-2)), last
