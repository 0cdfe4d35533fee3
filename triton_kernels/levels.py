"""Scores under unbounded decays, and their gradients: the harsh form of decay.py, on the stacks of stacks.py.

At each level a token is either a query or a key. So one matrix X holds both, and X X' holds that level's scores.
A token's score with itself is left to the caller.

Masks would take most of the time to compute, so `masks_ptr` holds them as bf16 zeros and ones: for each level, and then
for the queries and the keys of the whole chunk, one row for each row of a stack. A row marks first the tokens whose
decay it takes, its *span*, and then the rows that it is paired with.
"""

from typing import Any

import triton
import triton.language as tl

from .decay import exp, levels
from .plans import Array
from .products import dot, summed
from .stacks import ROWS, Stack, parts


def masks(xp: Any, height: int, bonus: bool) -> Array:
    """Made from indices, since a partitioned call could not hold a constant."""
    rows, chunk = ROWS.value, ROWS.value // height
    level, row, column = xp.meshgrid(
        *(xp.arange(n, dtype=xp.int32) for n in (levels(chunk) + 2, rows, 2 * rows)), indexing="ij"
    )
    i, t, half = row % chunk, column % chunk, 1 << level
    query = (i & half > 0) | (level == levels(chunk))
    own = (row < chunk) & (t == i) & (not bonus)  # without a bonus, r takes its own token's decay too
    spans = (i ^ t < half) & xp.where(query, (t < i) | own, t > i)
    return xp.asarray(xp.where(column < rows, spans, (i ^ t) // half == 1), dtype=xp.bfloat16)


@triton.jit
def _masks(masks_ptr: tl.tensor, level: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tl.load(masks_ptr + level * (2 * ROWS * ROWS) + (rows[:, None] * (2 * ROWS) + columns[None, :]))


@triton.jit
def _level(masks_ptr: tl.tensor, level: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """The spans and the pairs."""
    rows = tl.arange(0, ROWS)
    return _masks(masks_ptr, level, rows, tl.arange(0, CHUNK)), _masks(masks_ptr, level, rows, rows + ROWS)


@triton.jit
def _either(query: tl.tensor, q: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.where(query, q if q.dtype == k.dtype else q.to(tl.float32), k)  # Triton would take bf16 to float16


@triton.jit
def whole_spans(masks_ptr: tl.tensor, rows: tl.tensor, QUERIES: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """From the chunk's start to these rows of the queries, or else from these rows of the keys to its end."""
    return _masks(masks_ptr, levels(CHUNK) + (0 if QUERIES else 1), rows, tl.arange(0, CHUNK))


@triton.jit
def factor(spans: tl.tensor, log_w: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """The decay over each span. At most 1."""
    return exp(summed(spans, log_w, OPERAND))


@triton.jit
def chunk_decay(log_w: tl.tensor) -> tl.tensor:
    return exp(tl.sum(log_w.to(tl.float32), 0))


@triton.jit
def scores(
    masks_ptr: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    log_w: tl.tensor,
    stack: Stack,
    P: tl.tensor,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    """P, plus the scores between different tokens, on both sides of the diagonal."""
    CHUNK: tl.constexpr = log_w.shape[0]
    for level in tl.range(levels(CHUNK), num_stages=2):
        (spans, pairs), query = _level(masks_ptr, level, CHUNK), stack.i >> level & 1 == 1
        X = _either(query[:, None], q, k) * factor(spans, log_w, OPERAND)
        if CHUNK < ROWS and OPERAND == tl.bfloat16:  # RWKV7's Inv would magnify that each level rounds a token anew
            P += dot(X, X.T, None, 2) * pairs
        else:
            P += dot(X, X.to(OPERAND).T, None, parts(ROWS // CHUNK)) * pairs
    return P


@triton.jit
def gradients(
    masks_ptr: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    log_w: tl.tensor,
    stack: Stack,
    dQ: tl.tensor,  # through the incoming state, of the queries decayed from the chunk's start
    dK: tl.tensor,  # through the outgoing state, of the keys decayed to the chunk's end
    dP: tl.tuple,  # on both sides of the diagonal, as a sum of parts
    own_q: tl.tensor,  # through each token's score with itself
    own_k: tl.tensor,
    OPERAND: tl.constexpr,
) -> tl.tuple:
    """The gradients of q, k and log_w. Each factor passes its own to the tokens that it spans."""
    CHUNK: tl.constexpr = log_w.shape[0]
    PARTS: tl.constexpr = parts(ROWS // CHUNK)
    entering = whole_spans(masks_ptr, tl.arange(0, ROWS), True, CHUNK)
    leaving = whole_spans(masks_ptr, tl.arange(0, ROWS), False, CHUNK)
    dq, dk = dQ * factor(entering, log_w, OPERAND), dK * factor(leaving, log_w, OPERAND)
    dlog_w = dot(entering.T, (q * dq).to(OPERAND), dot(leaving.T, (k * dk).to(OPERAND), None, PARTS), PARTS)
    dq, dk = dq + own_q, dk + own_k

    for level in tl.range(levels(CHUNK), num_stages=2):
        (spans, pairs), query = _level(masks_ptr, level, CHUNK), (stack.i >> level & 1)[:, None]
        x, decay = _either(query == 1, q, k), factor(spans, log_w, OPERAND)
        X, dx = (x * decay).to(OPERAND), None
        for n in tl.static_range(len(dP)):
            dx = dot(dP[n] * pairs, X, dx, PARTS)
        dx *= decay
        dq, dk = dq + dx * query, dk + dx * (1 - query)
        dlog_w = dot(spans.T, (x * dx).to(OPERAND), dlog_w, PARTS)
    return dq, dk, dlog_w
