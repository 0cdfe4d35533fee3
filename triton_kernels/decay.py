"""How the decay between two tokens of a chunk is split into a factor for each.

A query i meets a key j < i through exp(sum of log_w over the tokens between them).

In a *mild* chunk that is exp(G_i) * exp(-G_j), with G the running sum of log_w: one product serves all pairs.

In a *harsh* chunk exp(-G) could overflow. Cut the chunk into blocks of `half` tokens, for half = 1, 2, 4 ...
Each pair lies in sibling blocks at exactly one such level, and its decay splits at the border between them
into two factors of at most 1. The level half = CHUNK stands for the states before and after the chunk. Gradients of
log_w need no cancelling terms in this form, so they stay accurate however small they are.

The functions here only compute on indices, so Triton and Gluon kernels both call them.
"""

import triton
import triton.language as tl

# No log_w of a mild chunk is below this, so over 64 tokens exp(G) and exp(-G) stay within 1e-21 and 1e21.
MILD_LOG_W = tl.constexpr(-0.75)
# exp of this is 0 in float32. Unlike -inf, it can be multiplied by 0.
FLOOR_LOG_W = tl.constexpr(-128.0)
LOG2E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def levels(chunk: int) -> int:
    """How many times a chunk can be halved."""
    return chunk.bit_length() - 1


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Two instructions, where tl.exp spends three more on denormal results."""
    return tl.exp2(x * LOG2E)


@triton.jit
def floored(log_w: tl.tensor) -> tl.tensor:
    return tl.where(log_w < FLOOR_LOG_W, FLOOR_LOG_W, log_w)


@triton.jit
def block(i: tl.tensor, half: tl.tensor) -> tl.tuple:
    """The band of token i's own block."""
    return i & -half, i | (half - 1)


@triton.jit
def sibling(i: tl.tensor, half: tl.tensor) -> tl.tuple:
    """The band of the tokens that token i is paired with at this level."""
    return block(i ^ half, half)
