"""Retention in chunks.

With D the decay from each token of a chunk to each later one, G its running logarithm and g the last of G:

    O = scale (exp(G) Q S + (D Q K') V)        S+ = exp(g) S + (last row of D * K)' V
"""

import jax
import jax.numpy as jnp

from jaxlin.kernels.plans import Arrays
from jaxlin.packing import Packing, zero_masked
from jaxlin.xla.chunks import widest
from jaxlin.xla.sealing import carry, cleared, scan_documents


def retention(inputs: Arrays, state: jax.Array, packing: Packing | None) -> tuple[jax.Array, jax.Array]:
    arrays = [zero_masked(inputs[name], packing) for name in "qkv"]
    log_w = jnp.broadcast_to(inputs["log_gamma"][..., None, :, None], (*inputs["v"].shape[:-1], 1))
    out, state = scan_documents(_group, state, zero_masked(log_w, packing), arrays, packing, widest(*arrays))
    return inputs["scale"][..., None, :, None] * out, state


def _group(
    state: jax.Array, group: list[jax.Array], has_reset: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k, v, log_w = group
    i = jnp.arange(q.shape[-2])[:, None]
    # Each column sums on its own: a difference of running sums would be NaN after a reset's -inf.
    D = jnp.where(i >= i.T, jnp.exp(jnp.cumsum(jnp.where(i > i.T, log_w, 0), -2)), 0)
    entering = jnp.exp(jnp.cumsum(log_w, -2))
    state, S = carry(state, entering[..., -1:, :], (D[..., -1:, :] * k.mT) @ v, has_reset)
    return state, entering * (q @ cleared(S, has_reset)) + (D * (q @ k.mT)) @ v, S
