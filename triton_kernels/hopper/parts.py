"""A float32 tile as a tuple of bf16 parts that add up to it: a high one alone, or a high and a low one."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .fragments import pack, unpack
from .products import wgmma
from .tiles import get, publish, put


@gluon.jit
def low_part(x: gl.tensor) -> gl.tensor:
    """What packing x loses, packed."""
    return pack(x - unpack(pack(x)))


@gluon.jit
def parts(x: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    high = pack(x)
    return (high,) if COUNT == 1 else (high, pack(x - unpack(high)))


@gluon.jit
def put_all(targets: gl.tuple, x: gl.tuple) -> None:
    for n in gl.static_range(len(targets)):
        put(targets[n], x[n])


@gluon.jit
def put_parts(tiles: gl.tuple, x: gl.tensor) -> None:
    put_all(tiles, parts(x, len(tiles)))
    publish()


@gluon.jit
def get_parts(tiles: gl.tuple) -> gl.tensor:
    return get(tiles[0]) if len(tiles) == 1 else get(tiles[0]) + get(tiles[1])


@gluon.jit
def start_parts(x: gl.tuple, y: gl.tuple, total: gl.tensor | None = None) -> gl.tensor:
    """total + x y, less the product of the low parts. With two parts it counts as three products."""
    total = wgmma(x[0], y[0], total)
    return total if len(x) == 1 else wgmma(x[1], y[0], wgmma(x[0], y[1], total))
