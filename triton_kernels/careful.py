"""Careful chunks of RWKV7: those in which rounding the scores to bf16 would show in the results.

When keys repeat, the scores ab are large and alike. Their roundings then add up where the terms of U cancel, and Inv
magnifies what is left. A *careful* chunk therefore gives the tensor cores its scores, Inv, U and the gradients of these
in two bf16 parts, a high and a low one. Each chunk of each head decides for itself, from ab.

A triangle has room for its own low part, so careful chunks save no more than the others. A *folded* matrix holds the
high part below the diagonal and the low part, transposed, above it. A folded Inv has zeros on its diagonal in place of
ones, which tells the backward pass that the chunk is careful.
"""

import triton
import triton.language as tl

from .tiles import band

# A chunk is careful if a row's *coupling* is above the limit. That is its sum of |ab| + 2 ab^2, plus a quarter of the
# size of the signed sum over the 16 or 32 rows around it, which tells repeated keys from keys that are merely many.
# Independent keys give about 3 in 64 channels, and 4 in 32. One repeated key passes the limit from -a.b = 0.02 on, or
# under RWKV7's fastest decay from 0.45. Below the limit, the errors stay within about three times the nudge of
# docs/api.md.
MOST_COUPLING, SIGNED_WEIGHT = tl.constexpr(5.25), tl.constexpr(0.25)
LEAST_MILD_DECAY = tl.constexpr(1e-11)  # over a portable chunk of 32 tokens


@triton.constexpr_function
def may_be_careful(height: int, operand: tl.dtype) -> bool:
    """Only RWKV7 has an inverse, and float32 is fine enough as it is."""
    return height == 2 and operand == tl.bfloat16


@triton.jit
def needs_care(ab: tl.tensor) -> tl.tensor:
    return tl.max(tl.sum(tl.abs(ab) + 2 * ab * ab, 1)) + SIGNED_WEIGHT * tl.abs(tl.sum(ab)) > MOST_COUPLING


@triton.jit
def was_careful(inverse_ptr: tl.tensor, place: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(inverse_ptr + tl.cast(place, tl.int64) * (CHUNK * CHUNK)) == 0


@triton.jit
def folded(x: tl.tensor) -> tl.tensor:
    """A lower triangular float32 matrix in bf16. Its diagonal keeps one part."""
    i, high = tl.arange(0, x.shape[0]), x.to(tl.bfloat16)
    return tl.where(i[:, None] >= i[None, :], high, (x - high).to(tl.bfloat16).T)


@triton.jit
def unfolded(x: tl.tensor) -> tl.tensor:
    i = tl.arange(0, x.shape[0])
    return band(x, 0 * i, i).to(tl.float32) + band(x.T, 0 * i, i - 1)


@triton.jit
def identity(SIZE: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, SIZE)[:, None] == tl.arange(0, SIZE)[None, :]).to(tl.float32)


@triton.jit
def key_scale(decay: tl.tensor) -> tl.tensor:
    """The part of each channel's decay over a chunk that the state takes in place of the keys.

    In a mild chunk that is all of it. The keys then reach the state as they were rounded for the scores: a repeated
    key, rounded anew, would be off the same way at every token.
    """
    return tl.where(decay > LEAST_MILD_DECAY, decay, 1.0)
