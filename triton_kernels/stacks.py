"""A chunk's queries, or its keys, as one matrix.

RWKV6 has one of each, r and k. RWKV7 has two, so its *stacks* have two rows for each token: r above a, and k above b.
One product of the stacks then gives all four kinds of score, and the same kernels serve both recurrences.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .packing import document
from .tiles import Columns, Rows, chunk_rows, in_band, load, store

ROWS = tl.constexpr(64)  # so a chunk has 64 tokens in RWKV6, and 32 in RWKV7


class Stack(NamedTuple):
    rows: Rows
    word: tl.tensor
    i: tl.tensor  # each row's token
    upper: tl.tensor  # whether it is r or k


@triton.constexpr_function
def parts(height: int) -> int:
    """How many parts of products.py a float32 needs."""
    return 2 if height == 1 else 3


@triton.jit
def chunk_stack(
    packing_ptrs: tl.tuple | None,
    head: tl.tensor,
    chunk: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
    CHUNK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> Stack:
    (rows, word), n = chunk_rows(packing_ptrs, head, chunk, T, H, CHUNK, HEIGHT), tl.arange(0, HEIGHT * CHUNK)
    return Stack(rows, word, n % CHUNK, n < CHUNK)


@triton.jit
def _only(rows: Rows, kept: tl.tensor) -> Rows:
    return Rows(rows.first, rows.offsets, rows.loaded & kept, rows.stored & kept)


@triton.jit
def load_stack(ptrs: tl.tuple, stack: Stack, columns: Columns) -> tl.tensor:
    if len(ptrs) == 1:
        return load(ptrs[0], stack.rows, columns)
    elif ptrs[0].dtype == ptrs[1].dtype:
        ptr = tl.where(stack.upper[:, None], ptrs[0], ptrs[1])  # Triton forgets that both are aligned
        return load(tl.multiple_of(ptr, [16, 16]), stack.rows, columns)
    else:
        upper = load(ptrs[0], _only(stack.rows, stack.upper), columns).to(tl.float32)
        return upper + load(ptrs[1], _only(stack.rows, ~stack.upper), columns)


@triton.jit
def store_stack(ptrs: tl.tuple, stack: Stack, columns: Columns, x: tl.tensor) -> None:
    for n in tl.static_range(len(ptrs)):
        store(ptrs[n], _only(stack.rows, stack.upper == (n == 0)), columns, x)


@triton.jit
def causal(P: tl.tensor, stack: Stack) -> tl.tensor:
    """The scores of each query with the earlier keys of its document, and of r with its own token's too."""
    return tl.where(in_band(stack.i, document(stack.word)[0], tl.where(stack.upper, stack.i, stack.i - 1)), P, 0.0)
