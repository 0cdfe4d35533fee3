"""The inverse of a unit triangular matrix, by doubling the inverted diagonal blocks as ../triangular.py does."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..decay import sibling
from . import ptx
from .blocks import block_ones, flipped, times_flipped
from .tiles import Tile, band, load, pack, product, publish, put, registers


@gluon.jit
def invert(L: Tile, Inv: Tile, i: gl.tensor) -> gl.tensor:
    """Leave (I - L)^-1 in Inv, and return it packed. Each level fills entries that were 0, so `|` adds."""
    lower = load(L)
    # Each warp inverts the 16 x 16 block on its own rows, in registers.
    block = gl.inline_asm(ptx.diagonal_block, ("=&r", "r", "r"), [lower, i // 16], registers(16, True))
    inverse = band(block_ones(), i % 16, i % 16) | band(block, i % 16 & -2, None)
    for level in gl.static_range(1, 4):
        coupling = band(times_flipped(inverse, flipped(block)), *sibling(i % 16, 1 << level))
        inverse |= pack(times_flipped(coupling, flipped(inverse)))

    inverse = band(gl.inline_asm(ptx.repeat, ("=&r", "r"), [inverse], lower.type), i & -16, i)
    for level in gl.static_range(4, 6):
        put(Inv, inverse)
        publish()
        inverse |= pack(product(band(product(inverse, L), *sibling(i, 1 << level)), Inv))
    put(Inv, inverse)
    return inverse
