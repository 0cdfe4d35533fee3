"""64 x 64 tiles in shared memory. The tensor cores take bf16, but inputs and results may pass through in another dtype.

The compiler does not see the accesses to tiles, so it adds no barriers: docs/hopper.md has the rules that stand in for
them. A warp reads and writes only its own 16 rows of a tile that is not transposed, which needs none.
"""

import collections
import dataclasses
from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from . import ptx
from .fragments import FLOATS, SIZE, THREADS, WARPGROUP, pack, registers, unpack


@gluon.aggregate
class Tile:
    """One of a program's tiles. They share one allocation, so that their addresses differ by constants."""

    memory: gl.shared_memory_descriptor
    index: gl.tensor
    transposed: gl.constexpr
    dtype: gl.constexpr


@dataclasses.dataclass(frozen=True)
class Layout:
    """Names for tiles that lie one after another. With at most 14, two programs fit on a multiprocessor."""

    names: type = dataclasses.field(repr=False)
    counts: tuple[int, ...]


def layout(**counts: int) -> gl.constexpr:
    """A name with a count of 1 stands for a tile, and any other for a tuple of them."""
    return gl.constexpr(Layout(collections.namedtuple("Tiles", counts), tuple(counts.values())))


Operand: TypeAlias = gl.base_value  # a Tile or a packed tensor


@gluon.constexpr_function
def shared_layout(bits: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=ptx.ROW_BYTES, element_bitwidth=bits, rank=rank)


@gluon.constexpr_function
def _count(LAYOUT: Layout, names: int | None = None) -> int:
    """How many tiles the first so many names have."""
    return sum(LAYOUT.counts[:names])


@gluon.jit
def _named(memory: gl.shared_memory_descriptor, first: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    found = ()
    for n in gl.static_range(len(LAYOUT.counts)):
        own = ()
        for m in gl.static_range(_count(LAYOUT, n), _count(LAYOUT, n + 1)):
            own += (Tile(memory, gl.to_tensor(first + m), False, gl.bfloat16),)
        found += own if len(own) == 1 else (own,)
    return LAYOUT.names(*found)


@gluon.jit
def allocate(LAYOUT: gl.constexpr) -> gl.tuple:
    """A program's tiles, by name."""
    memory = gl.allocate_shared_memory(gl.bfloat16, [_count(LAYOUT), SIZE, SIZE], shared_layout(16, 2))
    gl.inline_asm(ptx.check_first_tile(), "r", [memory])
    return _named(memory, 0, LAYOUT)


@gluon.jit
def nth(tiles: gl.tuple, n: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """The n-th of the sets of this layout that the tiles hold. Unlike an index, n may be chosen at run time."""
    return _named(tiles[0].memory, tiles[0].index + n * _count(LAYOUT), LAYOUT)


@gluon.jit
def allocate_vector() -> gl.shared_memory_descriptor:
    """Room to turn a value for each row into one for each column. The compiler does see these accesses."""
    return gl.allocate_shared_memory(gl.float32, [SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def select(first: gl.tensor, x: Tile, y: Tile) -> Tile:
    return Tile(x.memory, gl.where(first, x.index, y.index), x.transposed, x.dtype)


@gluon.jit
def as_dtype(x: Tile, DTYPE: gl.constexpr) -> Tile:
    """The same tile, for another dtype. A float32 one takes up the next tile too, and must have an even place."""
    if DTYPE == gl.float32:
        pairs = x.memory.reinterpret(DTYPE, [x.memory.shape[0] // 2, SIZE, SIZE], shared_layout(32, 2))
        return Tile(pairs, x.index // 2, False, DTYPE)
    else:
        return Tile(x.memory, x.index, x.transposed, DTYPE)


@gluon.jit
def all_as(tiles: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    return [as_dtype(x, DTYPE) for x in tiles]


@gluon.jit
def view(x: Tile) -> gl.shared_memory_descriptor:
    return x.memory.index(x.index).permute((1, 0)) if x.transposed else x.memory.index(x.index)


@gluon.jit
def tr(x: Tile) -> Tile:
    return Tile(x.memory, x.index, not x.transposed, x.dtype)


@gluon.jit
def swizzled_offset(TRANSPOSED: gl.constexpr, block: gl.tensor | None = None) -> gl.tensor:
    """Where the 16 bytes start that this thread names in its warp's first `ldmatrix` or `stmatrix`.

    A warp takes its own block of 16 rows, unless all are given one.
    """
    thread = gl.arange(0, WARPGROUP, THREADS)
    warp, lower, right = thread >> 5 if block is None else block, thread >> 3 & 1, thread >> 4 & 1
    row = (thread & 7) + (8 * right if TRANSPOSED else 8 * lower + 16 * warp)
    return ptx.ROW_BYTES * row + 16 * ((2 * warp + lower if TRANSPOSED else right) ^ (thread & 7))


@gluon.jit
def load(source: Tile) -> gl.tensor:
    """A tile, packed."""
    operands = source.memory, source.index, swizzled_offset(source.transposed)
    return gl.inline_asm(
        ptx.move_matrices(True, source.transposed), ("=&r", "r", "r", "r"), operands, registers(SIZE, True)
    )


@gluon.jit
def get(source: Tile) -> gl.tensor:
    """A tile, in float32."""
    return view(source).load(FLOATS) if source.dtype == gl.float32 else unpack(load(source), source.dtype)


@gluon.jit
def put(target: Tile, x: gl.tensor) -> None:
    if target.dtype == gl.float32:
        view(target).store(x)
    else:
        operands = pack(x, target.dtype), target.memory, target.index, swizzled_offset(target.transposed)
        gl.inline_asm(ptx.move_matrices(False, target.transposed), ("r", "r", "r", "r"), operands)


@gluon.jit
def publish() -> None:
    """Show what every thread has put to the others, the tensor cores and TMA."""
    fence_async_shared()
    gl.barrier()
