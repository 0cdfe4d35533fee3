"""The gradients of r, log_w, k, a and b, in the letters of rwkv7.py. Chunks and blocks of K are independent.

    dR = dO S' + tril(dO V') K + tril(dO U') B          dK = V D' + tril(dO V')' R + stril(dX V')' A
    dA = dX S' + stril(dX V') K + stril(dX U') B        dB = U D' + tril(dO U')' R + stril(dX U')' A

    dlog_w_t = sum_v(S dS) - (A dA)_t - sum over i < t of (R dR + A dA - K dK - B dB)_i

The terms of dlog_w nearly cancel, so all are formed from the very operands, as rounded, of the matrix products.
A harsh chunk needs no such terms: see levels.py.
"""

import triton
import triton.language as tl

from .decay import exp
from .factors import chunk_decay, is_harsh, running_sum
from .levels import gradients
from .packing import carries_state, document, reads_state, writes_state
from .rwkv7 import decayed, load_keys
from .tiles import band, block_columns, chunk_rows, dot, load, matrix_rows, rows_where, store, sum_rows
from .wide import Wide, contract, inner


@triton.jit
def _terms(y: Wide, state: Wide, p1: Wide, p2: Wide, word: tl.tensor, ROLE: tl.constexpr) -> tl.tuple:
    """y state', and the causal parts of y p1' and y p2': what the gradient of r, of a or of a key starts from."""
    OPERAND: tl.constexpr = state.ptr.dtype.element_ty
    i, (first, last) = tl.arange(0, word.shape[0]), document(word)
    if ROLE == "key":
        low1, low2, high, has_state = i, i + 1, last, writes_state(word, word.shape[0])
    else:
        low1, low2, high, has_state = first, first, i if ROLE == "r" else i - 1, reads_state(word)
    m1 = band(contract(y, p1, OPERAND), low1, high).to(OPERAND)
    m2 = band(contract(y, p2, OPERAND), low2, high).to(OPERAND)
    return rows_where(has_state, contract(y, state, OPERAND)), m1, m2


@triton.jit
def rwkv7_gradients(
    input_ptrs: tl.tuple,  # r, log_w, k, v, a, b
    packing_ptr: tl.tensor | None,
    states_ptr: tl.tensor,
    u_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    dstates_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    gradient_ptrs: tl.tuple,  # dr, dlog_w, dk, da, db
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    _, log_w_ptr, _, v_ptr, _, _ = input_ptrs
    dr_ptr, dlog_w_ptr, dk_ptr, da_ptr, db_ptr = gradient_ptrs
    blocks, chunks = tl.cdiv(K, BLOCK_K), tl.cdiv(T, CHUNK)
    place, keys = tl.program_id(0) // blocks, block_columns(tl.program_id(0) % blocks, BLOCK_K, K)
    tokens, word = chunk_rows(packing_ptr, place // chunks, place % chunks, T, H, CHUNK)
    i, state_rows, values = tl.arange(0, CHUNK), matrix_rows(place, keys.places, K), block_columns(0, BLOCK_V, V)
    S, dS = Wide(states_ptr, state_rows, values), Wide(dstates_ptr, state_rows, values)
    v, U = Wide(v_ptr, tokens, values), Wide(u_ptr, tokens, values)
    dO, dX = Wide(dout_ptr, tokens, values), Wide(dx_ptr, tokens, values)
    log_w, through = load(log_w_ptr, tokens, keys), inner(S, dS)
    decay = chunk_decay(log_w)
    through *= decay * carries_state(word)  # what every token's decay gains from the state that passes through

    if is_harsh(log_w):
        (dR, rk, rb), (dA, ak, ab) = _terms(dO, S, v, U, word, "r"), _terms(dX, S, v, U, word, "a")
        (dK, kr, ka), (dB, br, ba) = _terms(v, dS, dO, dX, word, "key"), _terms(U, dS, dO, dX, word, "key")
        (r, a, k, b), w = load_keys(input_ptrs, tokens, keys), exp(log_w.to(tl.float32))
        dP = rk + kr, rb + ka, ak + br, ab + ba
        (drw, da), (dk, db), dlog_w = gradients((r * w, a), (k, b), log_w, (dR, dA), (dK, dB), dP, OPERAND)
        dlog_w += through[None, :] + r * w * drw
        own_k, own_b = inner(dO, v)[:, None], inner(dO, U)[:, None]
        dr, dk, db = drw * w + own_k * k + own_b * b, dk + own_k * r, db + own_b * r
        for n in tl.static_range(4):
            store((dr_ptr, da_ptr, dk_ptr, db_ptr)[n], tokens, keys, (dr, da, dk, db)[n])
    else:
        raw = load_keys(input_ptrs, tokens, keys)
        G = running_sum(log_w, OPERAND)
        R, A, Kd, B = decayed(raw, exp(G), exp(G - log_w), exp(-G), OPERAND)
        z, m1, m2 = _terms(v, dS, dO, dX, word, "key")
        dK = dot(m2, A, dot(m1, R, z * decay[None, :]))
        store(dk_ptr, tokens, keys, dK * exp(-G))
        dG = Kd * dK
        z, m1, m2 = _terms(U, dS, dO, dX, word, "key")
        dB = dot(m2, A, dot(m1, R, z * decay[None, :]))
        store(db_ptr, tokens, keys, dB * exp(-G))
        dG += B * dB
        z, m1, m2 = _terms(dO, S, v, U, word, "r")
        entering = R * z
        dR = dot(m2, B, dot(m1, Kd, z))
        store(dr_ptr, tokens, keys, dR * exp(G))
        dG -= R * dR
        z, m1, m2 = _terms(dX, S, v, U, word, "a")
        entering = through + tl.sum(entering + A * z, 0)
        dA = dot(m2, B, dot(m1, Kd, z))
        store(da_ptr, tokens, keys, dA * exp(G - log_w))
        before = sum_rows(document(word)[0], i - 1, dG - A * dA, OPERAND)
        dlog_w = rows_where(reads_state(word), entering[None, :]) - A * dA + before
    store(dlog_w_ptr, tokens, keys, rows_where(tokens.loaded, dlog_w))
