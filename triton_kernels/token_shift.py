"""The token shift and its mixes.

    mixed_m = x + delta * mix_m,        delta = previous token - x, unless it is given

A program takes some of one chunk's tokens, one at a time, for a block of channels.
"""

import triton
import triton.language as tl

from .packing import DELETED, PREVIOUS_SHIFT, is_reset
from .tiles import Columns, load_vector, split_block, store_vector

CHUNK = tl.constexpr(64)  # of the packing words
SEARCH = tl.constexpr(1024)  # words at a time, through a run of masked tokens
STATE, RESET, MASKED = tl.constexpr(-1), tl.constexpr(-2), tl.constexpr(-3)  # what stands in for the token before


@triton.jit
def _own(T: tl.tensor, C: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's row, its first token, the token after its last, and its channels."""
    (place, channels), parts = split_block(tl.program_id(0), BLOCK, C), tl.cdiv(T, TOKENS)
    first = place % parts * TOKENS
    return (place // parts).to(tl.int64), first, tl.minimum(first + TOKENS, T), channels


@triton.jit
def _word(packing_ptr: tl.tensor, row: tl.tensor, t: tl.tensor, T: tl.tensor) -> tl.tensor:
    return tl.load(packing_ptr + row * tl.cdiv(T, CHUNK) * CHUNK + t, (t >= 0) & (t < T), 0)


@triton.jit
def _unmasked(
    packing_ptr: tl.tensor | None, row: tl.tensor, t: tl.tensor, T: tl.tensor, STEP: tl.constexpr, wanted: tl.tensor
) -> tl.tensor:
    """The first unmasked token from t on, in steps of 1 or -1. That is T or -1 if there is none."""
    if packing_ptr is not None:
        while wanted & (_word(packing_ptr, row, t, T) & DELETED != 0):
            n = tl.arange(0, SEARCH)
            t += STEP * tl.min(tl.where(_word(packing_ptr, row, t + STEP * n, T) & DELETED != 0, SEARCH, n))
    return t


@triton.jit
def _any_unmasked(packing_ptr: tl.tensor | None, row: tl.tensor, stop: tl.tensor, T: tl.tensor) -> tl.tensor:
    """In the chunk, before `stop`. If not, a program needs no neighbours, and must not search a long gap for them."""
    if packing_ptr is None:
        return True
    else:
        word = _word(packing_ptr, row, stop - 1, T)
        return (word & DELETED == 0) | (word >> PREVIOUS_SHIFT != 0)


@triton.jit
def _before(packing_ptr: tl.tensor | None, row: tl.tensor, t: tl.tensor, T: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """The token before t, or what stands in for it. `earlier` is the last unmasked token before t's chunk."""
    if packing_ptr is None:
        return t - 1
    else:
        word, own = _word(packing_ptr, row, t, T), tl.cast(t, tl.int32) % CHUNK
        place = (word >> PREVIOUS_SHIFT) - 1
        before = tl.where(place < 0, earlier, t - own + place)
        return tl.where(word & DELETED != 0, MASKED, tl.where(is_reset(word, own), RESET, before))


@triton.jit
def _previous(
    x_ptr: tl.tensor, state_ptr: tl.tensor | None, row: tl.tensor, before: tl.tensor, T: tl.tensor, channels: Columns
) -> tl.tensor:
    token = load_vector(x_ptr, row * T + before, channels, before >= 0)
    return token + load_vector(state_ptr, row, channels, before == STATE)


@triton.jit
def _load_mix(mix_ptr: tl.tensor, row: tl.tensor, channels: Columns, M: tl.constexpr) -> tl.tuple:
    mix = ()
    for m in tl.static_range(M):
        mix += (load_vector(mix_ptr, row * M + m, channels),)
    return mix


@triton.jit
def token_shift_forward(
    x_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    delta_ptr: tl.tensor | None,
    state_ptr: tl.tensor | None,
    packing_ptr: tl.tensor | None,
    mixed_ptrs: tl.tuple,
    last_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, first, stop, channels = _own(T, C, TOKENS, BLOCK)
    mix = _load_mix(mix_ptr, row, channels, len(mixed_ptrs))
    earlier = _unmasked(packing_ptr, row, first // CHUNK * CHUNK - 1, T, -1, _any_unmasked(packing_ptr, row, stop, T))
    for t in range(first, stop):
        before = _before(packing_ptr, row, t, T, earlier)
        x = load_vector(x_ptr, row * T + t, channels, before != MASKED)
        if delta_ptr is None:
            delta = _previous(x_ptr, state_ptr, row, before, T, channels) - x
        else:
            delta = load_vector(delta_ptr, row * T + t, channels, before != MASKED)
        for m in tl.static_range(len(mixed_ptrs)):
            store_vector(mixed_ptrs[m], row * T + t, channels, x + delta * mix[m])
    if stop == T:
        last = _previous(x_ptr, state_ptr, row, _unmasked(packing_ptr, row, stop - 1, T, -1, True), T, channels)
        store_vector(last_ptr, row, channels, last)


@triton.jit
def token_shift_backward(
    x_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    delta_ptr: tl.tensor | None,
    state_ptr: tl.tensor | None,
    packing_ptr: tl.tensor | None,
    dmixed_ptrs: tl.tuple,
    dlast_ptr: tl.tensor | None,
    dx_ptr: tl.tensor,
    dmix_ptr: tl.tensor,  # each program's partial sums
    ddelta_ptr: tl.tensor | None,
    dstate_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    M: tl.constexpr = len(dmixed_ptrs)
    row, first, stop, channels = _own(T, C, TOKENS, BLOCK)
    mix, dmix = _load_mix(mix_ptr, row, channels, M), ()
    for _ in tl.static_range(M):
        dmix += (tl.zeros([BLOCK], tl.float32),)

    # `owed` is the gradient that the next unmasked token, or else the final state, sends to the token before it.
    wanted = _any_unmasked(packing_ptr, row, stop, T)
    earlier = _unmasked(packing_ptr, row, first // CHUNK * CHUNK - 1, T, -1, wanted)
    after = _unmasked(packing_ptr, row, stop, T, 1, wanted | (first == 0))
    owed = load_vector(dlast_ptr, row, channels, after == T)
    if delta_ptr is None:
        shifts = (after < T) & (_before(packing_ptr, row, after, T, STATE) != RESET)
        for m in tl.static_range(M):
            owed += load_vector(dmixed_ptrs[m], row * T + after, channels, shifts) * mix[m]

    for t in tl.range(stop - 1, first - 1, -1, num_stages=3):
        before = _before(packing_ptr, row, t, T, earlier)
        unmasked = before != MASKED
        if delta_ptr is None:
            delta = _previous(x_ptr, state_ptr, row, before, T, channels)
            delta -= load_vector(x_ptr, row * T + t, channels, unmasked)
        else:
            delta = load_vector(delta_ptr, row * T + t, channels, unmasked)
        dx, ddelta, sums = tl.where(unmasked, owed, 0.0), tl.zeros([BLOCK], tl.float32), ()
        for m in tl.static_range(M):
            dmixed = load_vector(dmixed_ptrs[m], row * T + t, channels, unmasked)
            dx += dmixed
            ddelta += dmixed * mix[m]
            sums += (dmix[m] + dmixed * delta,)
        dmix, owed = sums, tl.where(unmasked, 0.0, owed)
        if delta_ptr is None:
            dx -= ddelta
            owed += tl.where(before == RESET, 0.0, ddelta)
        else:
            store_vector(ddelta_ptr, row * T + t, channels, ddelta)
        store_vector(dx_ptr, row * T + t, channels, dx)

    if first == 0:
        store_vector(dstate_ptr, row, channels, owed)
    for m in tl.static_range(M):
        store_vector(dmix_ptr, (row * tl.cdiv(T, TOKENS) + first // TOKENS) * M + m, channels, dmix[m])
