"""From the maps of stretches.py to the state that enters each stretch."""

import triton
import triton.language as tl

from .products import dot
from .tiles import block_columns, load_matrix, load_vector, state_block, store_matrix


@triton.jit
def chain(
    maps_ptr: tl.tensor,  # each stretch's M
    added_ptr: tl.tensor | None,  # each stretch's N
    first_ptr: tl.tensor | None,
    entering_ptr: tl.tensor,
    last_ptr: tl.tensor,
    stretches: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,  # at least K
    BLOCK_V: tl.constexpr,
    PIECE: tl.constexpr,  # how many columns of M to multiply at once, or 0 if it is a diagonal
    REVERSE: tl.constexpr,
) -> None:
    """Walk one head and one block of V through the stretches. After a reset M is 0, and ends a NaN too."""
    head, _, keys, values = state_block(tl.program_id(0), K, V, BLOCK_K, BLOCK_V)
    S = load_matrix(first_ptr, head, keys, values)
    for step in range(stretches):
        place = head * stretches + (stretches - 1 - step if REVERSE else step)
        store_matrix(entering_ptr, place, keys, values, S)
        N = load_matrix(added_ptr, place, keys, values)
        if PIECE == 0:
            M = load_vector(maps_ptr, place, keys)[:, None]
            S = tl.where(M == 0, 0.0, M * S) + N
        else:
            S, size = N, 0.0
            tl.debug_barrier()  # the pieces of S come back from memory, since registers cannot be indexed
            for piece in range(tl.cdiv(K, PIECE)):
                inner = block_columns(piece, PIECE, K)
                M = load_matrix(maps_ptr, place, keys, inner)
                S, size = S + dot(M, load_matrix(entering_ptr, place, inner, values)), size + tl.sum(tl.abs(M))
            S = tl.where(size == 0, N, S)
    store_matrix(last_ptr, head, keys, values, S)
