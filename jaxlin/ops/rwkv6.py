"""The RWKV6 op."""

import jax
from jax.typing import ArrayLike

from jaxlin.ops import checks, options, recurrence


def rwkv6(
    r: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    log_w: ArrayLike,
    u: ArrayLike,
    scale: ArrayLike = 1.0,
    initial_state: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_segment_id: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: options.Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The RWKV6 recurrence: linear attention with a decay for each token and channel.

    For each head, with a state S of shape [K, V] and ' for transpose::

        S_t   = diag(exp(log_w_t)) S_{t-1} + k_t v_t'
        out_t = scale * r_t' (S_{t-1} + diag(u) k_t v_t')

    `u`, the bonus of the current token, is [H, K]. The other arguments and the results are those of `rwkv7`.
    """
    sequences = checks.sequences("rwkv6", r=r, log_w=log_w, k=k, v=v)
    H, K = sequences["k"].shape[-2:]
    common = options.given("rwkv6", initial_state, resets, segment_ids, mask, initial_segment_id)
    bonus = checks.parameter("rwkv6", "u", u, H=H, K=K)
    return recurrence.run("rwkv6", sequences, (bonus,), scale, common, time_axis_name, implementation)
