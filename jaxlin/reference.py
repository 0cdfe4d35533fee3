"""The token-by-token scans: the specification of every op. They compute in the dtype of the state."""

import jax
import jax.numpy as jnp

from jaxlin.packing import Packing, zero_masked


def rwkv7(inputs: tuple[jax.Array, ...], state: jax.Array, packing: Packing | None) -> tuple[jax.Array, jax.Array]:
    """S_t = diag(exp(log_w_t)) S_{t-1} + b_t (a_t' S_{t-1}) + k_t v_t' and out_t = r_t' S_t."""

    def step(S: jax.Array, token: tuple[list[jax.Array], jax.Array | None]) -> tuple[jax.Array, jax.Array]:
        vectors, reset = token
        r, log_w, k, v, a, b = (x[..., None] for x in vectors)
        if reset is not None:
            S = jnp.where(reset[..., None, None, None], 0, S)
        S = jnp.exp(log_w) * S + b * (a * S).sum(-2, keepdims=True) + k * v.mT
        return S, (r * S).sum(-2)

    vectors = [jnp.moveaxis(zero_masked(x, packing).astype(state.dtype), -3, 0) for x in inputs]
    resets = None if packing is None else jnp.moveaxis(packing.resets, -1, 0)
    state, out = jax.lax.scan(step, state, (vectors, resets))
    return jnp.moveaxis(out, 0, -3), state
