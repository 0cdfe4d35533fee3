"""Formulas that treat each head of each token on its own, in one pass over memory.

A formula takes float32 blocks [heads, N]: a token's arrays, then the parameters. It returns the token's results and
then any terms to be summed over tokens, which is how a gradient's formula gives those of the parameters.
"""

import triton
import triton.language as tl

from .tiles import Columns, block_columns, load_matrix, split_block, store_matrix


@triton.jit
def _load_all(ptrs: tl.tuple, n: tl.tensor, heads: Columns, channels: Columns) -> tl.tuple:
    blocks = ()
    for m in tl.static_range(len(ptrs)):
        blocks += (load_matrix(ptrs[m], n, heads, channels).to(tl.float32),)
    return blocks


@triton.jit
def tokenwise(
    sequence_ptrs: tl.tuple,  # [batch, T, H, N]
    parameter_ptrs: tl.tuple,  # [batch, H, N]
    added_ptr: tl.tensor | None,  # to the first result
    result_ptrs: tl.tuple,
    share_ptrs: tl.tuple | None,  # [batch, stretches, H, N]: each stretch's sums
    T: tl.tensor,
    stretch: tl.tensor,
    H: tl.constexpr,
    N: tl.constexpr,
    FORMULA: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,  # at least N
) -> None:
    """Walk a block of heads through a stretch of one row's tokens."""
    SUMS: tl.constexpr = 0 if share_ptrs is None else len(share_ptrs)
    (place, heads), channels = split_block(tl.program_id(0), BLOCK_H, H), block_columns(0, BLOCK_N, N)
    row, first = (place // tl.cdiv(T, stretch)).to(tl.int64), place % tl.cdiv(T, stretch) * stretch
    parameters, sums = _load_all(parameter_ptrs, row, heads, channels), ()
    for _ in tl.static_range(SUMS):
        sums += (tl.zeros([BLOCK_H, BLOCK_N], tl.float32),)

    for t in range(first, tl.minimum(first + stretch, T)):
        results, added = FORMULA(_load_all(sequence_ptrs, row * T + t, heads, channels), parameters, channels), ()
        results = (results[0] + load_matrix(added_ptr, row * T + t, heads, channels),) + results[1:]
        for m in tl.static_range(len(result_ptrs)):
            store_matrix(result_ptrs[m], row * T + t, heads, channels, results[m])
        for m in tl.static_range(SUMS):
            added += (sums[m] + results[len(result_ptrs) + m],)
        sums = added
    for m in tl.static_range(SUMS):
        store_matrix(share_ptrs[m], place, heads, channels, sums[m])
