"""The token shift and its mixes.

    mixed_m = x + delta * mix_m,        delta = previous token - x, unless it is given

A program takes a stretch of one row's tokens, one at a time, for a block of channels. With packing, `links` holds two
int32 for each of T + 1 places: the token before it, and the first unmasked token from it on, or T.
"""

import triton
import triton.language as tl

from .tiles import Columns, load_vector, split_block, store_vector

# What stands in for the token before.
STATE, RESET, MASKED = tl.constexpr(-1), tl.constexpr(-2), tl.constexpr(-3)


@triton.jit
def _stretch(T: tl.tensor, C: tl.constexpr, STRETCH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's row, its first token, the token after its last, and its channels."""
    (place, channels), stretches = split_block(tl.program_id(0), BLOCK, C), tl.cdiv(T, STRETCH)
    first = place % stretches * STRETCH
    return (place // stretches).to(tl.int64), first, tl.minimum(first + STRETCH, T), channels


@triton.jit
def _link(links_ptr: tl.tensor | None, row: tl.tensor, t: tl.tensor, T: tl.tensor, AHEAD: tl.constexpr) -> tl.tensor:
    return t - 1 + AHEAD if links_ptr is None else tl.load(links_ptr + (row * (T + 1) + t) * 2 + AHEAD)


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
    links_ptr: tl.tensor | None,
    mixed_ptrs: tl.tuple,
    last_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    STRETCH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, first, stop, channels = _stretch(T, C, STRETCH, BLOCK)
    mix = _load_mix(mix_ptr, row, channels, len(mixed_ptrs))
    for t in range(first, stop):
        before = _link(links_ptr, row, t, T, 0)
        x = load_vector(x_ptr, row * T + t, channels, before != MASKED)
        if delta_ptr is None:
            delta = _previous(x_ptr, state_ptr, row, before, T, channels) - x
        else:
            delta = load_vector(delta_ptr, row * T + t, channels, before != MASKED)
        for m in tl.static_range(len(mixed_ptrs)):
            store_vector(mixed_ptrs[m], row * T + t, channels, x + delta * mix[m])
    if stop == T:
        last = _previous(x_ptr, state_ptr, row, _link(links_ptr, row, stop, T, 0), T, channels)
        store_vector(last_ptr, row, channels, last)


@triton.jit
def token_shift_backward(
    x_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    delta_ptr: tl.tensor | None,
    state_ptr: tl.tensor | None,
    links_ptr: tl.tensor | None,
    dmixed_ptrs: tl.tuple,
    dlast_ptr: tl.tensor | None,
    dx_ptr: tl.tensor,
    dmix_ptr: tl.tensor,  # each stretch's share
    ddelta_ptr: tl.tensor | None,
    dstate_ptr: tl.tensor,
    T: tl.tensor,
    C: tl.constexpr,
    STRETCH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    M: tl.constexpr = len(dmixed_ptrs)
    row, first, stop, channels = _stretch(T, C, STRETCH, BLOCK)
    mix, dmix = _load_mix(mix_ptr, row, channels, M), ()
    for _ in tl.static_range(M):
        dmix += (tl.zeros([BLOCK], tl.float32),)

    # `owed` is the gradient that the next unmasked token, or else the final state, sends to the token before it.
    after = _link(links_ptr, row, stop, T, 1)
    owed = load_vector(dlast_ptr, row, channels, after == T)
    if delta_ptr is None:
        shifts = (after < T) & (_link(links_ptr, row, after, T, 0) != RESET)
        for m in tl.static_range(M):
            owed += load_vector(dmixed_ptrs[m], row * T + after, channels, shifts) * mix[m]

    for t in tl.range(stop - 1, first - 1, -1, num_stages=3):
        before = _link(links_ptr, row, t, T, 0)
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
        store_vector(dmix_ptr, (row * tl.cdiv(T, STRETCH) + first // STRETCH) * M + m, channels, dmix[m])
