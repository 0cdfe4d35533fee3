"""The RWKV6 op."""

import jax
from jax.typing import ArrayLike

from jaxlin.kernels.recurrences import RWKV6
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
    cu_seqlens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: options.Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The RWKV6 recurrence: linear attention with a decay for each token and channel.

    For each head, with a state S of shape [K, V] and ' for transpose::

        S_t   = diag(exp(log_w_t)) S_{t-1} + k_t v_t'
        out_t = scale * r_t' (S_{t-1} + diag(u) k_t v_t')

    `r`, `k` and `log_w` (any value <= 0) are [..., T, H, K], `v` is [..., T, H, V], and the bonus `u` is [H, K]. It
    returns the output [..., T, H, V] in v's dtype, and the final state [..., H, K, V] in float32.

    `initial_state` is zeros by default. `resets` (bool) or `segment_ids` (int) mark documents, and `mask` (bool) the
    tokens that count; all are [..., T]. `initial_segment_id` [...] is the id of the last token that the state saw.
    `cu_seqlens` [..., N + 1] gives N documents' borders instead, and each its own state: states gain an axis N.
    `time_axis_name` is the axis of a `shard_map` that splits T, and `implementation` names a back end.

    >>> x = jnp.ones((3, 1, 1))
    >>> jaxlin.rwkv6(x, x, x, log_w=0 * x, u=x[0] / 2)[0].ravel().tolist()
    [0.5, 1.5, 2.5]
    """
    sequences = checks.sequences(RWKV6, r=r, log_w=log_w, k=k, v=v)
    common = options.given("rwkv6", initial_state, resets, segment_ids, mask, initial_segment_id, cu_seqlens)
    options.check_borders("rwkv6", cu_seqlens, sequences["k"].shape[-3], time_axis_name)
    return recurrence.run(RWKV6, sequences, {"u": u}, scale, common, time_axis_name, implementation)
