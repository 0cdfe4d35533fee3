"""RWKV6 in chunks.

With R the queries decayed from a chunk's start, K the keys decayed to its end, and P the scores within it, whose
diagonal is r' diag(u) k:

    O = R S + P V        S+ = exp(g) S + K' V
"""

import jax
import jax.numpy as jnp

from jaxlin.kernels.plans import Arrays
from jaxlin.packing import Packing, zero_masked
from jaxlin.xla.chunks import widest
from jaxlin.xla.scores import decayed_scores
from jaxlin.xla.sealing import carry, cleared, scan_documents


def rwkv6(inputs: Arrays, state: jax.Array, packing: Packing | None) -> tuple[jax.Array, jax.Array]:
    (r, log_w, k, v), u = (zero_masked(inputs[name], packing) for name in ("r", "log_w", "k", "v")), inputs["u"]
    bonus = (r.astype(u.dtype) * u[..., None, :, :] * k.astype(u.dtype)).sum(-1, keepdims=True)
    if packing is not None:
        r = jnp.where(packing.resets[..., None, None], 0, r)  # a reset neither keeps nor reads the state
    return scan_documents(_group, state, log_w, (r, k, v, bonus), packing, widest(r, k, v))


def _group(
    state: jax.Array, group: list[jax.Array], has_reset: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    r, k, v, bonus, log_w = group
    R, K, P, g = decayed_scores(r[..., None, :], k[..., None, :], log_w, bonus[..., None])
    state, S = carry(state, jnp.exp(g).mT, K.mT @ v, has_reset)
    return state, R @ cleared(S, has_reset) + P @ v, S
