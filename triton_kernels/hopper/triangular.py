"""The inverse of a unit triangular matrix, by doubling the inverted diagonal blocks as ../triangular.py does."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..decay import sibling
from . import ptx
from .tiles import TWO_ONES, Tile, band, load, pack, product, publish, put, registers


@gluon.jit
def _block_product(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.inline_asm(ptx.block_product, ("=&f", "r", "r"), [x, y], registers(16, False))


@gluon.jit
def invert(L: Tile, Inv: Tile, i: gl.tensor) -> gl.tensor:
    """Leave (I - L)^-1 in Inv, and return it packed. Each level fills entries that were 0, so `|` adds."""
    lower = load(L)
    # Each warp inverts the 16 x 16 block on its own rows, in registers.
    block = gl.inline_asm(ptx.diagonal_block, ("=&r", "r", "r"), [lower, i // 16], registers(16, True))
    identity = gl.full(block.shape, TWO_ONES, gl.int32, block.type.layout)
    inverse = band(identity, i % 16, i % 16) | band(block, i % 16 & -2, None)
    for level in gl.static_range(1, 4):
        coupling = band(_block_product(inverse, block), *sibling(i % 16, 1 << level))
        inverse |= pack(_block_product(coupling, inverse))

    inverse = band(gl.inline_asm(ptx.repeat, ("=&r", "r"), [inverse], lower.type), i & -16, i)
    for level in gl.static_range(4, 6):
        put(Inv, inverse)
        publish()
        inverse |= pack(product(band(product(inverse, L), *sibling(i, 1 << level)), Inv))
    put(Inv, inverse)
    return inverse
