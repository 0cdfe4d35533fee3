"""Decay factors as matrix products. See ../decay.py for mild and harsh chunks.

`W` is a tuple of bf16 tiles that add up to log_w: one tile for bf16, a high and a low part for float32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..decay import LOG2E, MILD_LOG_W, beside, floored
from . import ptx
from .tiles import ROWS, SIZE, Tile, done, get, load, more, ones, pack, publish, put, start, tile, tiles, tr, unpack


@gluon.jit
def log_w_tiles(memory: gl.shared_memory_descriptor, DTYPE: gl.constexpr) -> gl.tuple:
    """The tile that log_w arrives in, and the `W` that takes its place. They have tiles 0 and 1."""
    return tile(memory, 0, DTYPE), tiles(memory, 0, DTYPE.primitive_bitwidth // 16)


@gluon.jit
def put_parts(tiles: gl.tuple, x: gl.tensor) -> None:
    high = pack(x)
    put(tiles[0], high)
    if len(tiles) > 1:
        put(tiles[1], x - unpack(high))
    publish()


@gluon.jit
def get_parts(tiles: gl.tuple) -> gl.tensor:
    return get(tiles[0]) if len(tiles) == 1 else get(tiles[0]) + get(tiles[1])


@gluon.jit
def _is_harsh(log_w: gl.tensor) -> gl.tensor:
    return gl.inline_asm(ptx.any_below, ("=r", "r", "f"), [log_w, gl.to_tensor(MILD_LOG_W)], gl.int32) != 0


@gluon.jit
def prepare(raw: Tile, W: gl.tuple) -> gl.tensor:
    """Turn log_w as it arrived into `W`, and tell whether the chunk is harsh."""
    if len(W) == 1:
        harsh = _is_harsh(load(raw))
        if harsh:
            put_parts(W, floored(get(raw)))
    else:
        log_w = floored(get(raw))
        harsh = _is_harsh(pack(log_w))
        put_parts(W, log_w)
    return harsh


@gluon.jit
def start_sums(low: gl.tensor | None, high: gl.tensor | None, tiles: gl.tuple) -> gl.tensor:
    """Start to sum each row's band of rows."""
    selector = ones(low, high)
    total = start(selector, tiles[0])
    return total if len(tiles) == 1 else more(selector, tiles[1], total)


@gluon.jit
def chunk_decay(W: gl.tuple) -> gl.tensor:
    """The decay over the whole chunk, for each row of the state."""
    total = gl.zeros([SIZE], gl.float32, ROWS)
    for n in gl.static_range(len(W)):
        total += gl.inline_asm(ptx.row_sums, ("=f", "r"), [load(tr(W[n]))], total.type)
    return gl.exp2(total * LOG2E)


@gluon.jit
def level_factor(W: gl.tuple, i: gl.tensor, half: gl.tensor, query: gl.tensor) -> gl.tensor:
    """Each token's factor at one level of a harsh chunk, without its own decay. At most 1."""
    low, high = beside(i, half, query)
    return gl.exp2(done((start_sums(low, high, W),))[0] * LOG2E)


@gluon.jit
def own_factor(W: gl.tuple, half: gl.tensor) -> gl.tensor:
    """The further factor of a query that reads after its own token's decay."""
    return gl.exp2(get_parts(W) * gl.where(half > 0, LOG2E, 0.0))
