"""16 x 16 blocks, one in each warp. A warp multiplies its own in registers, with no barrier."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import ptx
from .fragments import SIZE, TWO_ONES, pack, registers
from .tiles import Tile, swizzled_offset

GROUP = gl.constexpr(16)


@gluon.jit
def block_zeros() -> gl.tensor:
    return gl.zeros([SIZE, GROUP], gl.float32, registers(GROUP, False).layout)


@gluon.jit
def block_ones() -> gl.tensor:
    return gl.full([SIZE, GROUP // 2], TWO_ONES, gl.int32, registers(GROUP, True).layout)


@gluon.jit
def load_block(source: Tile, m: gl.tensor | None, n: gl.tensor) -> gl.tensor:
    """Block (m, n) of a tile, packed. m = None is each warp's own rows."""
    offset = swizzled_offset(source.transposed, m)
    operands = source.memory, source.index, offset + ptx.GROUP_BYTES * n if source.transposed else offset ^ 32 * n
    return gl.inline_asm(
        ptx.move_matrices(True, source.transposed, 1), ("=&r", "r", "r", "r"), operands, registers(GROUP, True)
    )


@gluon.jit
def flipped(x: gl.tensor) -> gl.tensor:
    """x', packed."""
    return gl.inline_asm(ptx.flip_block, ("=&r", "r"), [pack(x)], registers(GROUP, True), is_pure=True)


@gluon.jit
def times_flipped(x: gl.tensor, y: gl.tensor, total: gl.tensor | None = None) -> gl.tensor:
    """total + x y', for a packed y."""
    operands = pack(x), y, block_zeros() if total is None else total
    return gl.inline_asm(ptx.block_product, ("=&f", "r", "r", "f"), operands, registers(GROUP, False), is_pure=True)
