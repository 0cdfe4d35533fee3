"""The gated delta rule as RWKV7, and GLA as RWKV6, for the back ends that have no form of their own for them.

With the decay w, the delta rule's update is w S + (beta k) (-w k)' S + (beta k) v'. GLA's output is
(w q)' S_{t-1} + (q . k) v. Shared keys and a head's decay are written out for every head and channel.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlin.kernels.plans import Arrays
from jaxlin.kernels.recurrences import RWKV6, RWKV7, Recurrence
from jaxlin.packing import Packing, zero_masked
from jaxlin.reference import unit_length


def host(declared: Recurrence) -> Recurrence:
    return RWKV7 if declared.low_rank else RWKV6


def through(
    backend: Callable[..., tuple[jax.Array, jax.Array]],
    declared: Recurrence,
    in_jax: bool,
    inputs: Arrays,
    state: Any,
    packing: Packing | None,
) -> tuple[jax.Array, jax.Array]:
    """`backend` is the `host`'s. The kernels get GLA's 16-bit inputs in bfloat16, which has the range for decayed ones.

    The delta rule takes float32. Where a token repeats, the gradient of beta is the small difference of those through
    the two places of beta k, and in bfloat16 it would be 40% off.
    """
    scale, H = inputs["scale"][..., None, :, None], inputs["v"].shape[-2]
    narrow = not (in_jax or declared.low_rank) and all(inputs[name].dtype.itemsize == 2 for name in "qkv")
    dtype = jnp.bfloat16 if narrow else scale.dtype
    x = {name: zero_masked(inputs[name], packing).astype(scale.dtype) for name in declared.sequences}
    q, k = (unit_length(x[name], -1) if declared.normalize else x[name] for name in "qk")
    q, k = (jnp.repeat(y, H // y.shape[-2], -2) for y in (q, k))
    log_w = x["log_w"] if declared.decay == "channel" else jnp.broadcast_to(x["log_w"][..., None], k.shape)
    q, w = scale * q, jnp.exp(log_w)

    def run(rest: Arrays, **operands: jax.Array) -> tuple[jax.Array, jax.Array]:
        rounded = {name: y.astype(dtype) for name, y in operands.items()}
        return backend({**rounded, **rest, "log_w": log_w}, state, packing)

    if declared.low_rank:
        b = x["beta"][..., None] * k
        return run({}, r=q, k=b, v=x["v"], a=-w * k, b=b)
    out, state = run({"u": jnp.zeros_like(k[..., 0, :, :])}, r=w * q, k=k, v=x["v"])
    return out.astype(q.dtype) + (q * k).sum(-1, keepdims=True) * x["v"], state
