"""What a chunk of RWKV6 or RWKV7 needs that does not depend on the state, in the letters of rwkv_scan.py."""

import triton
import triton.language as tl

from . import levels, tiles
from .careful import folded, identity, key_scale, may_be_careful, needs_care
from .decay import MILD_LOG_W, exp, floored
from .packing import meets_state
from .products import dot, summed
from .stacks import ROWS, Stack, causal, chunk_stack, load_stack, store_stack
from .tiles import block_columns, chunk_rows, load, load_matrix, load_vector, rows_where, store_matrix
from .triangular import invert


@triton.jit
def is_harsh(log_w: tl.tensor) -> tl.tensor:
    return tl.min(log_w.to(tl.float32)) < MILD_LOG_W


@triton.jit
def mild_factors(masks_ptr: tl.tensor, log_w: tl.tensor, stack: Stack, OPERAND: tl.constexpr) -> tl.tuple:
    """What makes R and A of the queries, and K and B of the keys."""
    CHUNK: tl.constexpr = log_w.shape[0]
    G = summed(levels.whole_spans(masks_ptr, stack.i, True, CHUNK), log_w, OPERAND)
    return levels.factor(levels.whole_spans(masks_ptr, tl.arange(0, ROWS), True, CHUNK), log_w, OPERAND), exp(-G)


@triton.jit
def _quarters(P: tl.tensor) -> tl.tuple:
    """rk, ak, rb and ab."""
    with_k, with_b = P.reshape(2, ROWS // 2, 2, ROWS // 2).permute(1, 3, 0, 2).split()
    return with_k.split() + with_b.split()


@triton.jit
def chunk_scores(
    query_ptrs: tl.tuple,
    key_ptrs: tl.tuple,
    log_w_ptr: tl.tensor,
    u_ptr: tl.tensor | None,
    masks_ptr: tl.tensor,
    head: tl.tensor,
    tokens: tiles.Rows,
    stack: Stack,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tuple:
    """rk, and in RWKV7 also ak, rb and Inv. Then whether the chunk is careful.

    A careful chunk has them folded, and Inv ak in place of ak: ak V grows along the chunk when a token repeats, and
    would magnify the rounding of Inv.
    """
    CHUNK: tl.constexpr = tokens.offsets.shape[0]
    P, same_token = tl.zeros([ROWS, ROWS], tl.float32), tiles.in_band(stack.i, stack.i, stack.i)
    for block in tl.range(tl.cdiv(K, BLOCK_K), disable_licm=True):
        keys = block_columns(block, BLOCK_K, K)
        q, k = load_stack(query_ptrs, stack, keys), load_stack(key_ptrs, stack, keys)
        log_w = floored(load(log_w_ptr, tokens, keys))
        if u_ptr is not None:  # the bonus
            own = tl.sum(load_vector(u_ptr, head, keys)[None, :] * q * k, 1)
            P = levels.scores(masks_ptr, q, k, log_w, stack, P + tl.where(same_token, own[:, None], 0.0), OPERAND)
        elif is_harsh(log_w):
            P += tl.where(same_token, dot(q, k.to(OPERAND).T), 0.0)
            P = levels.scores(masks_ptr, q, k, log_w, stack, P, OPERAND)
        else:
            decay, growth = mild_factors(masks_ptr, log_w, stack, OPERAND)
            P = dot(q * decay, (k * growth).to(OPERAND).T, P)
    P, careful = causal(P, stack), False
    if len(key_ptrs) == 1:
        return (P.to(OPERAND),), careful
    else:
        rk, ak, rb, ab = _quarters(P.to(OPERAND))
        if may_be_careful(len(key_ptrs), OPERAND):
            careful = needs_care(ab.to(tl.float32))
            if careful:
                fine = _quarters(P)
                exact = invert(fine[3])
                rk, ak, rb = folded(fine[0]), folded(dot(exact, fine[1])), folded(fine[2])
                Inv = folded(exact - identity(CHUNK))
            else:
                Inv = invert(ab)
        else:
            Inv = invert(ab)
        return (rk, ak, rb, Inv), careful


@triton.jit
def store_scores(score_ptrs: tl.tuple | None, place: tl.tensor, scores: tl.tuple) -> None:
    square = block_columns(0, scores[0].shape[0], scores[0].shape[0])
    for n in tl.static_range(0 if score_ptrs is None else len(score_ptrs)):
        store_matrix(score_ptrs[n], place, square, square, scores[n])


@triton.jit
def load_scores(score_ptrs: tl.tuple, place: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    square, scores = block_columns(0, CHUNK, CHUNK), ()
    for n in tl.static_range(len(score_ptrs)):
        scores += (load_matrix(score_ptrs[n], place, square, square),)
    return scores


@triton.jit
def rwkv_scores(
    query_ptrs: tl.tuple,
    key_ptrs: tl.tuple,
    log_w_ptr: tl.tensor,
    u_ptr: tl.tensor | None,
    masks_ptr: tl.tensor,
    packing_ptrs: tl.tuple | None,
    score_ptrs: tl.tuple,
    decayed_ptrs: tl.tuple | None,  # R and A, K and B, and each chunk's exp(g)
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """One chunk's scores, ahead of the scan, and what else its blocks of V would all repeat."""
    head, chunk = tl.program_id(0) // tl.cdiv(T, CHUNK), tl.program_id(0) % tl.cdiv(T, CHUNK)
    tokens, _ = chunk_rows(packing_ptrs, head, chunk, T, H, CHUNK)
    stack = chunk_stack(packing_ptrs, head, chunk, T, H, CHUNK, len(key_ptrs))
    scores, _ = chunk_scores(
        query_ptrs, key_ptrs, log_w_ptr, u_ptr, masks_ptr, head, tokens, stack, K, BLOCK_K, OPERAND
    )
    store_scores(score_ptrs, tl.program_id(0), scores)
    if decayed_ptrs is not None:
        for block in tl.range(tl.cdiv(K, BLOCK_K), disable_licm=True):
            keys = block_columns(block, BLOCK_K, K)
            log_w = floored(load(log_w_ptr, tokens, keys))
            for n in tl.static_range(2):
                decay = levels.factor(levels.whole_spans(masks_ptr, tl.arange(0, ROWS), n == 0, CHUNK), log_w, OPERAND)
                x = load_stack((query_ptrs, key_ptrs)[n], stack, keys) * decay
                if n == 1 and may_be_careful(len(key_ptrs), OPERAND):
                    x *= 1 / key_scale(levels.chunk_decay(log_w))[None, :]
                store_stack(decayed_ptrs[n], stack, keys, rows_where(meets_state(stack.word, n == 0, CHUNK), x))
            tiles.store_vector(decayed_ptrs[2], tl.program_id(0), keys, levels.chunk_decay(log_w))
