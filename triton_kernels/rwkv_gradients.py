"""The gradients along K of RWKV7 and RWKV6. Chunks and blocks of K are independent.

In a mild chunk let G be the running sum of log_w. Stack R = r exp(G) on A = a exp(G - log_w) as Q, K = k exp(-G) on
B = b exp(-G) as W, dO on dX as Y, and V on U as Z. In the other letters of rwkv_scan.py:

    dP = causal(Y Z')        dQ = Y S' + dP W        dW = Z (exp(g) dS+)' + dP' Q

    dlog_w_t = sum_v(S dS) - (A dA)_t - sum over i < t of (Q dQ - W dW)_i

The terms of dlog_w nearly cancel, so all are formed from the very operands, as rounded, of the matrix products.
A harsh chunk needs no such terms: see levels.py. RWKV6 takes every chunk as harsh.
"""

import triton
import triton.language as tl

from . import levels, tiles
from .careful import was_careful
from .decay import floored
from .packing import carried, document, reads_state, writes_state
from .products import added, dot, operand, summed
from .rwkv_scores import is_harsh, mild_factors
from .stacks import ROWS, causal, chunk_stack, load_stack, parts, store_stack
from .tiles import block_columns, chunk_rows, in_band, load, load_matrix, load_vector, rows_where, store

# A low part would spill registers in every chunk, so the careful ones get a launch of their own. It rarely has work,
# so each of its programs looks at many.
REDONE = tl.constexpr(32)


@triton.jit
def rwkv_gradients(
    query_ptrs: tl.tuple,  # r, and in RWKV7 a
    key_ptrs: tl.tuple,  # k and b
    log_w_ptr: tl.tensor,
    u_ptr: tl.tensor | None,
    masks_ptr: tl.tensor,
    value_ptrs: tl.tuple,  # v and U
    dout_ptrs: tl.tuple,  # dout and dX
    state_ptrs: tl.tuple,  # each chunk's S and dS+, transposed
    inverse_ptr: tl.tensor | None,  # if given, redo only the careful chunks, with dP in two parts
    packing_ptrs: tl.tuple | None,
    dquery_ptrs: tl.tuple,
    dkey_ptrs: tl.tuple,
    dlog_w_ptrs: tl.tuple,
    du_ptr: tl.tensor | None,  # each chunk's partial sum
    count: tl.tensor | None,  # of all chunks and blocks of K
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = len(key_ptrs)
    PARTS: tl.constexpr = parts(HEIGHT)
    CAREFUL: tl.constexpr = inverse_ptr is not None
    start, stop = tl.program_id(0), tl.program_id(0) + 1
    if CAREFUL:
        start, stop = start * REDONE, tl.minimum(stop * REDONE, count)
        places = tl.minimum(start + tl.arange(0, REDONE), stop - 1) // tl.cdiv(K, BLOCK_K)
        stop = tl.where(tl.max(was_careful(inverse_ptr, places, CHUNK)) != 0, stop, start)

    for n in tl.range(start, stop, num_stages=1, disable_licm=True):
        place, keys = tiles.split_block(n, BLOCK_K, K)
        if not CAREFUL or was_careful(inverse_ptr, place, CHUNK):
            head, chunk = place // tl.cdiv(T, CHUNK), place % tl.cdiv(T, CHUNK)
            tokens, word = chunk_rows(packing_ptrs, head, chunk, T, H, CHUNK)
            stack = chunk_stack(packing_ptrs, head, chunk, T, H, CHUNK, HEIGHT)

            dP, dQ = tl.zeros([ROWS, ROWS], tl.float32), tl.zeros([ROWS, BLOCK_K], tl.float32)
            dW, through = dQ, tl.zeros([BLOCK_V, BLOCK_K], tl.float32)
            for block in tl.range(tl.cdiv(V, BLOCK_V), disable_licm=True):
                values = block_columns(block, BLOCK_V, V)
                Y = operand(load_stack(dout_ptrs, stack, values), OPERAND)
                Z = operand(load_stack(value_ptrs, stack, values), OPERAND)
                S, dS = load_matrix(state_ptrs[0], place, values, keys), load_matrix(state_ptrs[1], place, values, keys)
                dP, dQ, dW = added(dP, Y, Z.T, PARTS), added(dQ, Y, S, PARTS), added(dW, Z, dS, PARTS)
                through += S.to(tl.float32) * dS
            fine = causal(dP, stack)
            dP = fine.to(OPERAND)
            dP_parts = (dP, (fine - dP).to(OPERAND)) if CAREFUL else (dP,)
            dQ, dW = rows_where(reads_state(stack.word), dQ), rows_where(writes_state(stack.word, CHUNK), dW)
            log_w = floored(load(log_w_ptr, tokens, keys))
            whole = levels.chunk_decay(log_w)
            # What every token's decay gains from the state that passes through.
            through = carried(tl.sum(through, 0) * whole, word)

            if HEIGHT == 1 or is_harsh(log_w):
                q, k = load_stack(query_ptrs, stack, keys), load_stack(key_ptrs, stack, keys)
                own = tl.where(in_band(stack.i, stack.i, stack.i), dP, 0.0)  # of each token's scores with itself
                if u_ptr is None:
                    own_q, own_k = dot(own, k.to(OPERAND)), dot(own.T, q.to(OPERAND))
                else:
                    dbonus, u = tl.sum(own.to(tl.float32), 1)[:, None], load_vector(u_ptr, head, keys)[None, :]
                    tiles.store_vector(du_ptr, place, keys, tl.sum(dbonus * q * k, 0))
                    own_q, own_k = dbonus * u * k, dbonus * u * q
                mirrored = [part + part.T for part in dP_parts]
                dq, dk, dlog_w = levels.gradients(
                    masks_ptr, q, k, log_w, stack, dQ, dW, mirrored, own_q, own_k, OPERAND
                )
                store_stack(dquery_ptrs, stack, keys, dq)
                store_stack(dkey_ptrs, stack, keys, dk)
                dlog_w += through[None, :]
            else:
                (decay, growth), t = mild_factors(masks_ptr, log_w, stack, OPERAND), tl.arange(0, CHUNK)
                Q = (load_stack(query_ptrs, stack, keys) * decay).to(OPERAND)
                W = (load_stack(key_ptrs, stack, keys) * growth).to(OPERAND)
                entering = through + tl.sum(Q * dQ, 0)
                for m in tl.static_range(len(dP_parts)):
                    dQ = dot(dP_parts[m], W, dQ)
                store_stack(dquery_ptrs, stack, keys, dQ * decay)
                first = document(word)[0]  # below, A's rows also count for their own token
                dlog_w = summed(in_band(stack.i, first, t) & (stack.i + stack.upper <= t[:, None]), -(Q * dQ), OPERAND)
                dW *= whole[None, :]
                for m in tl.static_range(len(dP_parts)):
                    dW = dot(dP_parts[m].T, Q, dW)
                store_stack(dkey_ptrs, stack, keys, dW * growth)
                dlog_w = summed(in_band(stack.i, first, t - 1), W * dW, OPERAND, dlog_w)
                dlog_w += rows_where(reads_state(word), entering[None, :])
            store(dlog_w_ptrs[0], tokens, keys, rows_where(tokens.loaded, dlog_w))
