"""The formulas of jaxlin/xla/formulas.py, for tokenwise.py, each with its gradient. Channels past N read as 0."""

import math

import triton
import triton.language as tl

from .tiles import Columns

LAYER_NORM_EPSILON, GROUP_NORM_EPSILON = tl.constexpr(1e-5), tl.constexpr(64e-5)
SMALLEST_SQUARE, FASTEST_DECAY = tl.constexpr(1e-24), tl.constexpr(math.exp(-0.5))


@triton.jit
def _sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _unit(x: tl.tensor) -> tl.tuple:
    """x at unit length, the factor that took it there, and whether that depends on x."""
    square = _sum(x * x)
    factor = tl.rsqrt(tl.maximum(square, SMALLEST_SQUARE))
    return x * factor, factor, square > SMALLEST_SQUARE


@triton.jit
def _standardised(x: tl.tensor, epsilon: tl.constexpr, channels: Columns) -> tl.tuple:
    """x with mean 0 and variance 1, and the factor in it."""
    x = tl.where((channels.places < channels.width)[None, :], x - _sum(x) / channels.width, 0.0)
    factor = tl.rsqrt(_sum(x * x) / channels.width + epsilon)
    return x * factor, factor


@triton.jit
def _before_standardising(dy: tl.tensor, y: tl.tensor, factor: tl.tensor, channels: Columns) -> tl.tensor:
    return factor * (dy - (_sum(dy) + y * _sum(dy * y)) / channels.width)


@triton.jit
def layer_norm(arrays: tl.tuple, parameters: tl.tuple, channels: Columns) -> tl.tuple:
    (x,), (weight, bias) = arrays, parameters
    return (_standardised(x, LAYER_NORM_EPSILON, channels)[0] * weight + bias,)


@triton.jit
def layer_norm_gradients(arrays: tl.tuple, parameters: tl.tuple, channels: Columns) -> tl.tuple:
    (dy, x), (weight, _) = arrays, parameters
    y, factor = _standardised(x, LAYER_NORM_EPSILON, channels)
    return _before_standardising(dy * weight, y, factor, channels), dy * y, dy


@triton.jit
def operands(arrays: tl.tuple, parameters: tl.tuple, channels: Columns) -> tl.tuple:
    (r, k, v, v_first, za, zv, zw), (a0, v0, w0, k_k, k_a, r_k) = arrays, parameters
    rate, kk = tl.sigmoid(za + a0), _unit(k * k_k)[0]
    key, value = k * (1 + (rate - 1) * k_a), v + (v_first - v) * tl.sigmoid(zv + v0)
    return -tl.sigmoid(zw + w0) * FASTEST_DECAY, key, value, -kk, kk * rate, _sum(r * key * r_k) * value


@triton.jit
def operands_gradients(arrays: tl.tuple, parameters: tl.tuple, channels: Columns) -> tl.tuple:
    (dlog_w, dkey, dvalue, da, db, dbonus), (r, k, v, v_first, za, zv, zw) = arrays[:6], arrays[6:]
    a0, v0, w0, k_k, k_a, r_k = parameters
    rate, share, (kk, factor, scaled) = tl.sigmoid(za + a0), tl.sigmoid(zv + v0), _unit(k * k_k)
    gain, decay = 1 + (rate - 1) * k_a, tl.sigmoid(zw + w0)
    dzw = dlog_w * decay * (decay - 1) * FASTEST_DECAY
    key, dscore = k * gain, _sum(dbonus * (v + (v_first - v) * share))
    dkey, dvalue, dkk = dkey + dscore * r * r_k, dvalue + dbonus * _sum(r * key * r_k), db * rate - da
    dza, dzv = (dkey * k * k_a + db * kk) * rate * (1 - rate), dvalue * (v_first - v) * share * (1 - share)
    dscaled = factor * (dkk - tl.where(scaled, _sum(dkk * kk), 0.0) * kk)
    gradients = dscore * key * r_k, dkey * gain + dscaled * k_k, dvalue * (1 - share), dvalue * share, dza, dzv, dzw
    return gradients + (dza, dzv, dzw, dscaled * k, dkey * k * (rate - 1), dscore * r * key)


@triton.jit
def readout(arrays: tl.tuple, parameters: tl.tuple, channels: Columns) -> tl.tuple:
    (out, g), bonus, (weight, bias) = arrays[:2], arrays[2] if len(arrays) > 2 else 0.0, parameters
    return ((_standardised(out, GROUP_NORM_EPSILON, channels)[0] * weight + bias + bonus) * g,)


@triton.jit
def readout_gradients(arrays: tl.tuple, parameters: tl.tuple, channels: Columns) -> tl.tuple:
    (dy, out, g), bonus, (weight, bias) = arrays[:3], arrays[3] if len(arrays) > 3 else 0.0, parameters
    (y, factor), dsum = _standardised(out, GROUP_NORM_EPSILON, channels), dy * g
    dout = _before_standardising(dsum * weight, y, factor, channels)
    return (dout, dy * (y * weight + bias + bonus), dsum)[: len(arrays) - 1] + (dsum * y, dsum)
