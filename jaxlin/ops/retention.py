"""The retention op."""

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxlin import time_axis
from jaxlin.kernels.recurrences import RETENTION
from jaxlin.ops import checks, options, recurrence


def retention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    log_gamma: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_segment_id: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: options.Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """RetNet's retention: linear attention with one decay for each head.

    For each head, with a state S of shape [K, V] and ' for transpose::

        S_t   = exp(log_gamma) S_{t-1} + k_t v_t'
        out_t = scale * q_t' S_t

    `q` and `k` are [..., T, H, K], and `v` is [..., T, H, V]. `log_gamma` is [H], at most 0, and `retnet_log_gamma(H)`
    by default; inside a `shard_map` or `pmap` that may have split the heads, it must be given. `scale` is K ** -0.5 by
    default. It returns the output [..., T, H, V] in v's dtype, and the final state [..., H, K, V] in float32.

    `initial_state` is zeros by default. `resets` (bool) or `segment_ids` (int) mark documents, and `mask` (bool) the
    tokens that count; all are [..., T]. `initial_segment_id` [...] is the id of the last token that the state saw.
    `cu_seqlens` [..., N + 1] gives N documents' borders instead, and each its own state: states gain an axis N.
    `time_axis_name` is the axis of a `shard_map` that splits T, and `implementation` names a back end.

    >>> x = jnp.ones((3, 1, 1))
    >>> jaxlin.retention(x, x, x, log_gamma=jnp.zeros(1), segment_ids=jnp.array([0, 0, 1]))[0].ravel().tolist()
    [1.0, 2.0, 1.0]
    """
    sequences = checks.sequences(RETENTION, q=q, k=k, v=v)
    if log_gamma is None:
        _check_all_heads_are_here(time_axis_name)
        log_gamma = retnet_log_gamma(sequences["k"].shape[-2])
    # The back ends take the scale with the decay: it is rarely 1 here, and the kernels apply it at no cost.
    parameters = {"log_gamma": log_gamma, "scale": recurrence.head_scales("retention", scale, sequences)}
    common = options.given("retention", initial_state, resets, segment_ids, mask, initial_segment_id, cu_seqlens)
    options.check_borders("retention", cu_seqlens, sequences["k"].shape[-3], time_axis_name)
    return recurrence.run(RETENTION, sequences, parameters, 1.0, common, time_axis_name, implementation)


def retnet_log_gamma(H: int) -> np.ndarray:
    """RetNet's decays for a layer of H heads, as `retention` takes them: log1p(-2 ** (-5 - h)) for head h.

    >>> np.exp(jaxlin.retnet_log_gamma(2)).round(6).tolist()
    [0.96875, 0.984375]
    """
    if not isinstance(H, int | np.integer) or H < 0:
        raise ValueError(f"retnet_log_gamma: H must be an int >= 0, got {H!r}. Pass the whole layer's count of heads.")
    return np.log1p(-(2.0 ** (-5 - np.arange(H))))


def _check_all_heads_are_here(time_axis_name: str | None) -> None:
    time_axis.check("retention", time_axis_name)
    mesh = jax.sharding.get_abstract_mesh()
    if axes := tuple(name for name in mesh.manual_axes if name != time_axis_name and mesh.shape[name] > 1):
        raise ValueError(
            f"retention: expected log_gamma inside a shard_map or pmap over {axes}, got None. The default depends on "
            "which heads a device holds. Pass jaxlin.retnet_log_gamma(H) for all H heads, split as the heads are."
        )
