"""The inverse of a unit triangular matrix, by doubling the inverted diagonal blocks as ../triangular.py does.

Matrices here are tuples of one or two packed parts: see parts.py.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..decay import sibling
from . import ptx
from .blocks import block_ones, flipped, times_flipped
from .fragments import band, registers
from .parts import get_parts, parts, put_all, put_parts, start_parts
from .products import wait
from .tiles import load, publish


@gluon.jit
def _band(x: gl.tuple, low: gl.tensor, high: gl.tensor | None) -> gl.tuple:
    return [band(part, low, high) for part in x]


@gluon.jit
def _block_product(x: gl.tuple, y: gl.tuple) -> gl.tuple:
    high = flipped(y[0])
    total = times_flipped(x[0], high)
    if len(x) > 1:
        total = times_flipped(x[1], high, times_flipped(x[0], flipped(y[1]), total))
    return parts(total, len(x))


@gluon.jit
def _product(x: gl.tuple, y: gl.tuple) -> gl.tuple:
    return parts(wait(start_parts(x, y)), len(x))


@gluon.jit
def _joined(x: gl.tuple, y: gl.tuple) -> gl.tuple:
    """x + y, where each entry is 0 in one of them."""
    return (x[0] | y[0],) if len(x) == 1 else (x[0] | y[0], x[1] | y[1])


@gluon.jit
def invert(L: gl.tuple, Inv: gl.tuple, i: gl.tensor) -> gl.tuple:
    """(I - L)^-1, in as many parts as L has tiles. Those of Inv are scratch."""
    # Each warp inverts the 16 x 16 block on its own rows, in registers.
    block = [gl.inline_asm(ptx.diagonal_block, ("=&r", "r", "r"), [load(x), i // 16], registers(16, True)) for x in L]
    inverse = _band(block, i % 16 & -2, None)
    inverse = (inverse[0] | band(block_ones(), i % 16, i % 16),) + inverse[1:]
    for level in gl.static_range(1, 4):
        coupling = _band(_block_product(inverse, block), *sibling(i % 16, 1 << level))
        inverse = _joined(inverse, _block_product(coupling, inverse))

    inverse = _band([gl.inline_asm(ptx.repeat, ("=&r", "r"), [x], registers(64, True)) for x in inverse], i & -16, i)
    for level in gl.static_range(4, 6):
        put_all(Inv, inverse)
        publish()
        inverse = _joined(inverse, _product(_band(_product(inverse, L), *sibling(i, 1 << level)), Inv))
    return inverse


@gluon.jit
def refined(u: gl.tensor, L: gl.tuple, inverse: gl.tuple, X: gl.tuple) -> gl.tensor:
    """u = inverse X, after one step of iterative refinement, all in two parts. It overwrites the tiles of X.

    When a token repeats exactly, X grows along the chunk and the inverse's roundings repeat along its diagonals. They
    then add up even from two parts, whereas those of L only stand for slightly different keys.
    """
    residual = get_parts(X) - u
    put_parts(X, u)
    residual, u = wait(start_parts(L, X, residual)), get_parts(X)
    put_parts(X, residual)
    return wait(start_parts(inverse, X, u))
