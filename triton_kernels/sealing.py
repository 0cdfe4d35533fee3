"""Keeping a NaN or an infinity from outliving its document, although the tensor cores multiply by the masks' zeros.

The state that leaves a chunk with a reset owes nothing to what came before that reset. If the portable scan finds it
not finite, it works it out again from the last document's tokens alone.
"""

import triton
import triton.language as tl

from .decay import exp
from .packing import DELETED, document
from .tiles import Columns, block_columns, load_vector, load_words


@triton.jit
def is_finite(blocks: tl.tuple) -> tl.tensor:
    zeros = 0.0
    for n in tl.static_range(len(blocks)):
        zeros += 0.0 * blocks[n]
    return tl.sum(zeros) == 0


@triton.jit
def last_document(
    query_ptrs: tl.tuple,
    key_ptrs: tl.tuple,
    log_w_ptr: tl.tensor,
    v_ptr: tl.tensor,
    packing_ptrs: tl.tuple,
    head: tl.tensor,
    chunk: tl.tensor,
    values: Columns,
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """The transposed blocks of the state that a chunk's last document leaves, token by token."""
    keys = ()
    for n in tl.static_range((K + BLOCK_K - 1) // BLOCK_K):
        keys += (block_columns(n, BLOCK_K, K),)
    S = [tl.zeros([values.places.shape[0], BLOCK_K], tl.float32) for _ in keys]
    first = document(load_words(packing_ptrs, head, chunk, CHUNK - 1, T, H, CHUNK))[0]
    for i in range(first, tl.minimum(T - chunk * CHUNK, CHUNK)):
        present = load_words(packing_ptrs, head, chunk, i, T, H, CHUNK) & DELETED == 0
        row = (tl.cast(head // H, tl.int64) * T + chunk * CHUNK + i) * H + head % H
        v, u, stepped = load_vector(v_ptr, row, values, present)[:, None], 0.0, ()
        for n in tl.static_range(len(keys) if len(key_ptrs) > 1 else 0):
            u += tl.sum(S[n] * load_vector(query_ptrs[1], row, keys[n], present)[None, :], 1, keep_dims=True)
        for n in tl.static_range(len(keys)):
            block = S[n] * exp(load_vector(log_w_ptr, row, keys[n], present))[None, :]
            for m in tl.static_range(len(key_ptrs)):
                block += (v, u)[m] * load_vector(key_ptrs[m], row, keys[n], present)[None, :]
            stepped += (block,)
        S = stepped
    return S
