"""Decay factors for the portable kernels. See decay.py for mild and harsh chunks."""

import triton
import triton.language as tl

from .decay import MILD_LOG_W, beside, floored
from .tiles import Columns, Rows, load, sum_rows


@triton.jit
def load_log_w(ptr: tl.tensor, tokens: Rows, keys: Columns):
    """log_w made finite, and whether the chunk is harsh."""
    log_w = load(ptr, tokens, keys)
    return floored(log_w), tl.min(log_w.to(tl.float32)) < MILD_LOG_W


@triton.jit
def chunk_decay(log_w: tl.tensor):
    return tl.exp(tl.sum(log_w.to(tl.float32), 0))


@triton.jit
def mild_factors(log_w: tl.tensor, OPERAND: tl.constexpr):
    """The decay up to each token, the decay before it, and the inverse of the first."""
    i = tl.arange(0, log_w.shape[0])
    G = sum_rows(tl.zeros_like(i), i, log_w, OPERAND)
    return tl.exp(G), tl.exp(G - log_w), tl.exp(-G)


@triton.jit
def level_factors(log_w: tl.tensor, half: tl.tensor, query: tl.tensor, OPERAND: tl.constexpr):
    """Each token's factor at one level of a harsh chunk, with its own decay and without. At most 1."""
    low, high = beside(tl.arange(0, log_w.shape[0]), half, query)
    between = sum_rows(low, high, log_w, OPERAND)
    return tl.exp(between + tl.where(half > 0, log_w, 0.0)), tl.exp(between)
