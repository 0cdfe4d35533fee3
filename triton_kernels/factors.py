"""Decay factors for the portable kernels. See decay.py for mild and harsh chunks."""

import triton
import triton.language as tl

from .decay import MILD_LOG_W, beside, exp, floored
from .tiles import sum_rows


@triton.jit
def is_harsh(log_w: tl.tensor) -> tl.tensor:
    return tl.min(log_w.to(tl.float32)) < MILD_LOG_W


@triton.jit
def chunk_decay(log_w: tl.tensor) -> tl.tensor:
    return exp(tl.sum(log_w.to(tl.float32), 0))


@triton.jit
def running_sum(log_w: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """G, in a mild chunk."""
    i = tl.arange(0, log_w.shape[0])
    return sum_rows(None, i, log_w, OPERAND)


@triton.jit
def level_factors(log_w: tl.tensor, half: tl.tensor, query: tl.tensor, OPERAND: tl.constexpr) -> tl.tuple:
    """Each token's factor at one level of a harsh chunk, with its own decay and without. At most 1."""
    log_w = floored(log_w)
    between = sum_rows(*beside(tl.arange(0, log_w.shape[0]), half, query), log_w, OPERAND)
    return exp(between + log_w), exp(between)
