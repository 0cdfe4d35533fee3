"""The blocks' work on each head of each token. Arrays are [..., T, H, N], and parameters [H, N]."""

import math

import jax
import jax.numpy as jnp

type Arrays = tuple[jax.Array, ...]

LAYER_NORM_EPSILON, GROUP_NORM_EPSILON = 1e-5, 64e-5
SMALLEST_NORM, FASTEST_DECAY = 1e-12, math.exp(-0.5)


def _for_each_token(parameters: Arrays, arrays: Arrays) -> Arrays:
    return tuple(jax.lax.broadcast_to_rank(x, arrays[0].ndim) for x in parameters)


def standardised(x: jax.Array, epsilon: float) -> jax.Array:
    return jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=epsilon)


def layer_norm(arrays: Arrays, parameters: Arrays) -> Arrays:
    (x,), (weight, bias) = arrays, _for_each_token(parameters, arrays)
    return (standardised(x, LAYER_NORM_EPSILON) * weight + bias,)


def operands(arrays: Arrays, parameters: Arrays) -> Arrays:
    """RWKV7's log_w, k, v, a and b, and the bonus that goes around its recurrence."""
    (r, k, v, v_first, za, zv, zw), (a0, v0, w0, k_k, k_a, r_k) = arrays, _for_each_token(parameters, arrays)
    rate, kk = jax.nn.sigmoid(za + a0), k * k_k
    # The floor stands under the root, where it also keeps the gradient at a zero key finite.
    square = (kk**2).sum(-1, keepdims=True)
    kk *= jax.lax.rsqrt(jnp.where(square > SMALLEST_NORM**2, square, SMALLEST_NORM**2))
    key, value = k * (1 + (rate - 1) * k_a), v + (v_first - v) * jax.nn.sigmoid(zv + v0)
    log_w = -FASTEST_DECAY * jax.nn.sigmoid(zw + w0)
    return log_w, key, value, -kk, kk * rate, (r * key * r_k).sum(-1, keepdims=True) * value


def readout(arrays: Arrays, parameters: Arrays) -> Arrays:
    """The group norm and the gate, with RWKV7's bonus if there is one."""
    (out, g, *bonus), (weight, bias) = arrays, _for_each_token(parameters, arrays)
    return (sum(bonus, standardised(out, GROUP_NORM_EPSILON) * weight + bias) * g,)
