"""Decay factors as matrix products. See ../decay.py for mild and harsh chunks.

`W` is a tuple of bf16 tiles that add up to log_w: one tile for bf16, a high and a low part for float32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..decay import MILD_LOG_W, beside, floored
from .tiles import SIZE, Tile, done, get, more, ones, publish, put, shared_layout, start

LOG2E = gl.constexpr(1.4426950408889634)


@gluon.jit
def parts(raw: Tile):
    """The `W` that lives in the memory of the tile which log_w arrives in."""
    if raw.dtype == gl.bfloat16:
        return (raw,)
    else:
        pair = raw.reinterpret(gl.bfloat16, [2, SIZE, SIZE], shared_layout(16, 2))
        return pair.index(0), pair.index(1)


@gluon.jit
def put_parts(tiles: gl.tuple, x: gl.tensor):
    for n in gl.static_range(len(tiles)):
        # Cutting bits off is cheaper than rounding, and the last part makes up for it.
        part = x if n == len(tiles) - 1 else (x.to(gl.int32, bitcast=True) & -0x10000).to(gl.float32, bitcast=True)
        put(tiles[n], part)
        x -= part
    publish()


@gluon.jit
def get_parts(tiles: gl.tuple):
    return get(tiles[0]) if len(tiles) == 1 else get(tiles[0]) + get(tiles[1])


@gluon.jit
def prepare(raw: Tile, W: gl.tuple):
    """Turn log_w as it arrived into `W`, and tell whether the chunk is harsh."""
    log_w = get(raw)
    harsh = gl.min(gl.min(log_w, 1), 0) < MILD_LOG_W
    if harsh:
        put_parts(W, floored(log_w))
    elif len(W) > 1:
        put_parts(W, log_w)
    return harsh


@gluon.jit
def start_sums(selector: gl.tensor, tiles: gl.tuple):
    total = start(selector, tiles[0])
    return total if len(tiles) == 1 else more(selector, tiles[1], total)


@gluon.jit
def log2_decay(W: gl.tuple, low: gl.tensor | None, high: gl.tensor | None):
    """The decay over each row's band of tokens, as a logarithm to base 2."""
    selector = ones(low, high)
    return done((start_sums(selector, W), selector))[0] * LOG2E


@gluon.jit
def log2_running_and_total(W: gl.tuple, i: gl.tensor):
    """The decay up to each token, and over the whole chunk (in every row)."""
    lower, every = ones(None, i), ones(None, None)
    running, total, _, _ = done((start_sums(lower, W), start_sums(every, W), lower, every))
    return running * LOG2E, total * LOG2E


@gluon.jit
def level_factor(W: gl.tuple, i: gl.tensor, half: gl.tensor, query: gl.tensor):
    """Each token's factor at one level of a harsh chunk, without its own decay. At most 1."""
    low, high = beside(i, half, query)
    return gl.exp2(log2_decay(W, low, high))


@gluon.jit
def own_factor(W: gl.tuple, half: gl.tensor):
    """The further factor of a query that reads after its own token's decay."""
    return gl.exp2(get_parts(W) * gl.where(half > 0, LOG2E, 0.0))
