"""The RWKV7 op."""

import jax
from jax.typing import ArrayLike

from jaxlin.kernels.recurrences import RWKV7
from jaxlin.ops import checks, options, recurrence


def rwkv7(
    r: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    log_w: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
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
    """The RWKV7 recurrence: a delta rule with a diagonal-plus-low-rank transition.

    For each head, with a state S of shape [K, V] and ' for transpose::

        S_t   = diag(exp(log_w_t)) S_{t-1} + b_t (a_t' S_{t-1}) + k_t v_t'
        out_t = scale * r_t' S_t

    T is time, H is heads, K and V are the key and value widths. There may be any number of leading axes. Arrays
    are bfloat16, float16 or float32, and both results are differentiable in every floating argument.

    Args:
        r: receptance, [..., T, H, K].
        k: keys, [..., T, H, K].
        v: values, [..., T, H, V].
        log_w: the logarithm of the decay, [..., T, H, K]. Any value <= 0, -inf included. It may be float32 beside
            16-bit inputs, and keeps its precision.
        a: what reads the state, [..., T, H, K]. RWKV7 models pass minus the normalised key.
        b: where that reading is written, [..., T, H, K]. RWKV7 models pass the normalised key times its rate.
        scale: a scalar factor on the output. It may be traced.
        initial_state: [..., H, K, V], broadcast over the leading axes. Zeros by default.
        resets: bool [..., T]. The state is zeroed before each True token, the first included.
        segment_ids: int [..., T]. A reset wherever the id changes. Not together with `resets`.
        initial_segment_id: int [...], the id of the last unmasked token that `initial_state` saw. A first token with
            another id is a reset. It is required when both `segment_ids` and `initial_state` are given.
        cu_seqlens: int [..., N + 1]. Document i is the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`, and has its
            own state: the final one is [..., N, H, K, V], and so is the initial one, unless all share one [H, K, V].
            Other tokens are padding. Not together with `resets`, `segment_ids` or `time_axis_name`.
        mask: bool [..., T]. The result is as if the False tokens were deleted, with their resets and ids. They
            output 0, get gradient 0 and may hold NaN.
        time_axis_name: inside `shard_map` or `pmap`, the axis that T is split over. The initial and the final state
            belong to the whole sequence, and are the same on each of its devices.
        implementation: "triton", "triton_portable", "interpret", "xla" or "reference". A named one runs or raises.
            None takes `default_implementation()`, or "xla" for K > 256, V > 512 or float64.

    Returns:
        The output [..., T, H, V] in v's dtype, and the final state [..., H, K, V] in float32.

    >>> x = jnp.ones((3, 1, 1))  # with a.b = -1, each token replaces what the state held
    >>> jaxlin.rwkv7(x, x, 5 * x, log_w=0 * x, a=-x, b=x)[0].ravel().tolist()
    [5.0, 5.0, 5.0]
    """
    sequences = checks.sequences(RWKV7, r=r, log_w=log_w, k=k, v=v, a=a, b=b)
    common = options.given("rwkv7", initial_state, resets, segment_ids, mask, initial_segment_id, cu_seqlens)
    options.check_borders("rwkv7", cu_seqlens, sequences["k"].shape[-3], time_axis_name)
    return recurrence.run(RWKV7, sequences, {}, scale, common, time_axis_name, implementation)
