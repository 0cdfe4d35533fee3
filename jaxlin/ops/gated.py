"""The gated delta rule and GLA."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxlin import sharding
from jaxlin.kernels.recurrences import gated
from jaxlin.ops import checks, options, recurrence


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    log_w: ArrayLike,
    beta: ArrayLike,
    scale: ArrayLike | None = None,
    normalize: bool = False,
    initial_state: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_segment_id: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: options.Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The recurrence of Gated DeltaNet and, with a decay for each channel, of KDA.

    For each head, with a state S of shape [K, V] and ' for transpose::

        D     = diag(exp(log_w_t)) S_{t-1}
        S_t   = D + beta_t k_t (v_t - D' k_t)'
        out_t = scale * q_t' S_t

    `v` is [..., T, H, V]. `q` and `k` are [..., T, G, K], where G divides H, and head h reads key head h // (H // G).
    `log_w` is [..., T, H] or [..., T, H, K], at most 0. `beta` is [..., T, H], from 0 to 2. `scale` is K ** -0.5 by
    default. `normalize` first multiplies `q` and `k` by rsqrt(sum of squares + 1e-6). It returns the output
    [..., T, H, V] in v's dtype, and the final state [..., H, K, V] in float32.

    `initial_state` is zeros by default. `resets` (bool) or `segment_ids` (int) mark documents, and `mask` (bool) the
    tokens that count; all are [..., T]. `initial_segment_id` [...] is the id of the last token that the state saw.
    `cu_seqlens` [..., N + 1] gives N documents' borders instead, and each its own state: states gain an axis N.
    `time_axis_name` is the axis of a `shard_map` that splits T, and `implementation` names a back end.

    >>> k, v, zeros = jnp.ones((2, 1, 1)), jnp.array([[[3.0]], [[5.0]]]), jnp.zeros((2, 1))
    >>> jaxlin.gated_delta_rule(k, k, v, log_w=zeros, beta=zeros + 1)[0].ravel().tolist()
    [3.0, 5.0]
    """
    common = options.given("gated_delta_rule", initial_state, resets, segment_ids, mask, initial_segment_id, cu_seqlens)
    return _run(
        scale, normalize, common, cu_seqlens, time_axis_name, implementation, q=q, k=k, v=v, log_w=log_w, beta=beta
    )


def gla(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    log_w: ArrayLike,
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
    """Gated linear attention and, with a decay for each head, Mamba-2's scan.

    For each head, with a state S of shape [K, V] and ' for transpose::

        S_t   = diag(exp(log_w_t)) S_{t-1} + k_t v_t'
        out_t = scale * q_t' S_t

    `v` is [..., T, H, V]. `q` and `k` are [..., T, G, K], where G divides H, and head h reads key head h // (H // G).
    `log_w` is [..., T, H] or [..., T, H, K], at most 0. `scale` is K ** -0.5 by default. It returns the output
    [..., T, H, V] in v's dtype, and the final state [..., H, K, V] in float32.

    `initial_state` is zeros by default. `resets` (bool) or `segment_ids` (int) mark documents, and `mask` (bool) the
    tokens that count; all are [..., T]. `initial_segment_id` [...] is the id of the last token that the state saw.
    `cu_seqlens` [..., N + 1] gives N documents' borders instead, and each its own state: states gain an axis N.
    `time_axis_name` is the axis of a `shard_map` that splits T, and `implementation` names a back end.

    >>> x = jnp.ones((3, 1, 1))
    >>> jaxlin.gla(x, x, x, log_w=jnp.array([[0.0], [0.0], [-jnp.inf]]))[0].ravel().tolist()
    [1.0, 2.0, 1.0]
    """
    common = options.given("gla", initial_state, resets, segment_ids, mask, initial_segment_id, cu_seqlens)
    return _run(scale, False, common, cu_seqlens, time_axis_name, implementation, q=q, k=k, v=v, log_w=log_w)


def _run(
    scale: ArrayLike | None,
    normalize: bool,
    common: dict[str, jax.Array],
    cu_seqlens: ArrayLike | None,
    time_axis_name: str | None,
    implementation: options.Implementation | None,
    **given: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    declared = gated("beta" in given, np.ndim(given["log_w"]) >= np.ndim(given["k"]), bool(normalize))
    sequences = checks.sequences(declared, **given)
    sequences |= _keys_for_each_device(sequences)
    parameters: dict[str, ArrayLike] = {"scale": recurrence.head_scales(declared.name, scale, sequences)}
    options.check_borders(declared.name, cu_seqlens, sequences["k"].shape[-3], time_axis_name)
    return recurrence.run(declared, sequences, parameters, 1.0, common, time_axis_name, implementation)


def _keys_for_each_device(sequences: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """`q` and `k` repeated, where an explicit mesh splits the value heads more finely than they can be."""
    heads, G = sequences["k"].ndim - 2, sequences["k"].shape[-2]
    placed = (jax.typeof(x).sharding for x in sequences.values())
    pieces = math.lcm(G, *(sharding.devices(each.mesh, each.spec[heads : heads + 1]) for each in placed))
    return {} if pieces == G else {name: jnp.repeat(sequences[name], pieces // G, heads) for name in "qk"}
