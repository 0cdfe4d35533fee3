"""The RWKV7 op."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlin import device, reference
from jaxlin.ops import checks, options
from jaxlin.packing import zero_masked
from jaxlin.sharding import vary_like
from jaxlin.xla import rwkv7 as xla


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
    mask: ArrayLike | None = None,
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
        mask: bool [..., T]. The result is as if the False tokens were deleted, with their resets and ids. They
            output 0, get gradient 0 and may hold NaN.
        implementation: "triton", "triton_portable", "interpret", "xla" or "reference". A named one runs or raises.
            None takes `default_implementation()`, or "xla" for K > 256, V > 512 or float64.

    Returns:
        The output [..., T, H, V] in v's dtype, and the final state [..., H, K, V] in float32.
    """
    arrays = checks.sequences("rwkv7", k=k, r=r, log_w=log_w, a=a, b=b, v=v)
    checks.scalar("rwkv7", "scale", scale)
    common = options.given("rwkv7", initial_state, resets, segment_ids, mask)
    implementation = options.implementation("rwkv7", implementation, arrays)
    factor = None if isinstance(scale, int | float) and scale == 1 else scale
    return _run(arrays, factor, common, implementation, device.compute_capability())


@functools.partial(jax.jit, static_argnums=(3, 4))
def _run(
    arrays: dict[str, jax.Array],
    scale: jax.Array | None,
    common: dict[str, jax.Array],
    implementation: options.Implementation,
    compute_capability: int,
) -> tuple[jax.Array, jax.Array]:
    state, packing = options.settle("rwkv7", arrays, common)
    r, _, _, v, _, _ = inputs = tuple(arrays[name] for name in ("r", "log_w", "k", "v", "a", "b"))
    if r.size == 0 or v.size == 0:
        return jnp.zeros_like(v), state
    if scale is not None:
        # Scaling r, not the output, keeps a float16 output from overflowing before it is scaled down.
        scaled = zero_masked(r, packing).astype(state.dtype) * scale.astype(state.dtype)
        inputs = (scaled if implementation in ("xla", "reference") else scaled.astype(r.dtype), *inputs[1:])
    operands = (inputs, state, packing)
    operands = vary_like(operands, operands)
    if implementation in ("xla", "reference"):
        out, state = (xla.rwkv7 if implementation == "xla" else reference.rwkv7)(*operands)
        out = zero_masked(out, packing)  # already 0, but its cotangent may be NaN
    else:
        from jaxlin.triton import rwkv7 as kernels  # Triton is slow to import, and exists only on Linux

        out, state = kernels.rwkv7(*operands, implementation, compute_capability)
    return out.astype(v.dtype), state
