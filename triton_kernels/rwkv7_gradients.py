"""The gradients of r, log_w, k, a and b, in the letters of rwkv7.py. Chunks and blocks of K are independent.

    dR = dO S' + tril(dO V') K + tril(dO U') B          dK = V D' + tril(dO V')' R + stril(dX V')' A
    dA = dX S' + stril(dX V') K + stril(dX U') B        dB = U D' + tril(dO U')' R + stril(dX U')' A

    dlog_w_t = sum_v(S dS) - (A dA)_t - sum over i < t of (R dR + A dA - K dK - B dB)_i

The terms of dlog_w nearly cancel, so all are formed from the very operands, as rounded, of the matrix products.
"""

import triton
import triton.language as tl

from .decay import beside, is_query, levels, sibling
from .factors import chunk_decay, level_factors, load_log_w, mild_factors
from .packing import carries_state, document, reads_state, writes_state
from .rwkv7 import load_decayed
from .tiles import (
    Columns,
    Rows,
    band,
    block_columns,
    chunk_rows,
    dot,
    load,
    matrix_rows,
    rows_where,
    store,
    sum_rows,
)


@triton.jit
def _contract(x: tl.tuple, y: tl.tuple, V: tl.constexpr, BLOCK_V: tl.constexpr, OPERAND: tl.constexpr):
    """x y', for two (pointer, rows) pairs of width V."""
    total = tl.zeros([x[1].offsets.shape[0], y[1].offsets.shape[0]], tl.float32)
    for block in range(tl.cdiv(V, BLOCK_V)):
        values = block_columns(block, BLOCK_V, V)
        total = dot(load(x[0], x[1], values), load(y[0], y[1], values).to(OPERAND).T, total)
    return total


@triton.jit
def _inner(x_ptr: tl.tensor, y_ptr: tl.tensor, rows: Rows, V: tl.constexpr, BLOCK_V: tl.constexpr):
    """sum_v(x y)."""
    total = tl.zeros(rows.offsets.shape, tl.float32)
    for block in range(tl.cdiv(V, BLOCK_V)):
        values = block_columns(block, BLOCK_V, V)
        total += tl.sum(load(x_ptr, rows, values).to(tl.float32) * load(y_ptr, rows, values), 1)
    return total


@triton.jit
def _store_all(ptrs: tl.tuple, tokens: Rows, keys: Columns, gradients: tl.tuple):
    for n in tl.static_range(len(ptrs)):
        store(ptrs[n], tokens, keys, gradients[n])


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
):
    dr_ptr, dlog_w_ptr, dk_ptr, da_ptr, db_ptr = gradient_ptrs
    blocks, chunks = tl.cdiv(K, BLOCK_K), tl.cdiv(T, CHUNK)
    place, keys = tl.program_id(0) // blocks, block_columns(tl.program_id(0) % blocks, BLOCK_K, K)
    tokens, word = chunk_rows(packing_ptr, place // chunks, place % chunks, T, H, CHUNK)
    i, first, reads, writes = tl.arange(0, CHUNK), document(word)[0], reads_state(word), writes_state(word, CHUNK)
    state_rows = matrix_rows(place, keys.places, K)
    v, U, dO, dX = (input_ptrs[3], tokens), (u_ptr, tokens), (dout_ptr, tokens), (dx_ptr, tokens)
    S, dS = (states_ptr, state_rows), (dstates_ptr, state_rows)

    log_w, harsh = load_log_w(input_ptrs[1], tokens, keys)
    decay = chunk_decay(log_w)
    through = decay * _inner(states_ptr, dstates_ptr, state_rows, V, BLOCK_V) * carries_state(word)
    drk = band(_contract(dO, v, V, BLOCK_V, OPERAND).to(OPERAND), first, i)
    drb = band(_contract(dO, U, V, BLOCK_V, OPERAND).to(OPERAND), first, i)
    dak = band(_contract(dX, v, V, BLOCK_V, OPERAND).to(OPERAND), first, i - 1)
    dab = band(_contract(dX, U, V, BLOCK_V, OPERAND).to(OPERAND), first, i - 1)

    if harsh:
        own, factor = level_factors(log_w, CHUNK, True, OPERAND)
        leaving = level_factors(log_w, CHUNK, False, OPERAND)[1]
        dr = rows_where(reads, _contract(dO, S, V, BLOCK_V, OPERAND)) * own
        da = rows_where(reads, _contract(dX, S, V, BLOCK_V, OPERAND)) * factor
        dk = rows_where(writes, _contract(v, dS, V, BLOCK_V, OPERAND)) * leaving
        db = rows_where(writes, _contract(U, dS, V, BLOCK_V, OPERAND)) * leaving
        r, a, k, b = load_decayed(input_ptrs, tokens, keys, (1.0, 1.0, 1.0), tl.float32)
        dlog_w = through[None, :] + r * dr + sum_rows(*beside(i, CHUNK, False), r * dr + a * da, OPERAND)
        dlog_w += sum_rows(*beside(i, CHUNK, True), k * dk + b * db, OPERAND)
        for level in tl.range(levels(CHUNK) + 1, disable_licm=True):
            half = CHUNK // 2 >> level
            own, factor = level_factors(log_w, half, is_query(i, half), OPERAND)
            R, A, Kd, B = load_decayed(input_ptrs, tokens, keys, (own, factor, factor), OPERAND)
            low, high = sibling(i, half)
            rk, rb, ak, ab = band(drk, low, high), band(drb, low, high), band(dak, low, high), band(dab, low, high)
            dR, dA = dot(rb, B, dot(rk, Kd)), dot(ab, B, dot(ak, Kd))
            dK, dB = dot(ak.T, A, dot(rk.T, R)), dot(ab.T, A, dot(rb.T, R))
            dr, da, dk, db = dr + dR * own, da + dA * factor, dk + dK * factor, db + dB * factor
            spanned = sum_rows(*beside(i, half, ~is_query(i, half)), R * dR + A * dA + Kd * dK + B * dB, OPERAND)
            dlog_w += spanned + tl.where(half > 0, R * dR, 0.0)
        _store_all(gradient_ptrs, tokens, keys, (dr, rows_where(tokens.loaded, dlog_w), dk, da, db))
    else:
        own, factor, growth = mild_factors(log_w, OPERAND)
        R, A, Kd, B = load_decayed(input_ptrs, tokens, keys, (own, factor, growth), OPERAND)
        dK = dot(dak.T, A, dot(drk.T, R, rows_where(writes, _contract(v, dS, V, BLOCK_V, OPERAND)) * decay[None, :]))
        store(dk_ptr, tokens, keys, dK * growth)
        dG = Kd * dK
        dB = dot(dab.T, A, dot(drb.T, R, rows_where(writes, _contract(U, dS, V, BLOCK_V, OPERAND)) * decay[None, :]))
        store(db_ptr, tokens, keys, dB * growth)
        dG += B * dB
        dR = rows_where(reads, _contract(dO, S, V, BLOCK_V, OPERAND))
        entering = R * dR
        dR = dot(drb, B, dot(drk, Kd, dR))
        store(dr_ptr, tokens, keys, dR * own)
        dG -= R * dR
        dA = rows_where(reads, _contract(dX, S, V, BLOCK_V, OPERAND))
        entering = through + tl.sum(entering + A * dA, 0)
        dA = dot(dab, B, dot(dak, Kd, dA))
        store(da_ptr, tokens, keys, dA * factor)
        dlog_w = rows_where(reads, entering[None, :]) - A * dA + sum_rows(first, i - 1, dG - A * dA, OPERAND)
        store(dlog_w_ptr, tokens, keys, rows_where(tokens.loaded, dlog_w))
