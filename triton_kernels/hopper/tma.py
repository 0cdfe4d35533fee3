"""Tiles between global and shared memory, through the Tensor Memory Accelerator.

Arrays arrive as descriptors of [batch, T, H, width], and move in blocks of one head's 64 tokens and 64 channels. Past
the last token or channel, TMA reads zeros, which are inert, and writes nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.language.nvidia.hopper.tma import store_wait

from . import ptx
from .descriptors import located
from .fragments import SIZE
from .tiles import Tile, publish, put


@gluon.jit
def chunk_at(chunk: gl.tensor, H: gl.constexpr, block: gl.tensor = 0, PROGRAMS: gl.constexpr = 1) -> gl.tuple:
    """The coordinates of a chunk of this program's head, which has so many, and of a block of its channels."""
    head = gl.program_id(0) // PROGRAMS
    return head // H, chunk * SIZE, head % H, gl.to_tensor(block * SIZE)


@gluon.jit
def new_barrier(LOADS: gl.constexpr = 1) -> gl.shared_memory_descriptor:
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=LOADS)
    return barrier


@gluon.jit
def _copy(DIRECTION: gl.constexpr, arrays: gl.tuple, tiles: gl.tuple, at: gl.tuple, barrier: gl.base_value) -> None:
    blocks, operands = (), (tiles[0].memory, barrier)
    for n in gl.static_range(len(tiles)):
        blocks += (located(arrays[n], at),)
        operands += (tiles[n].index,) + blocks[n]
    form: gl.constexpr = ptx.copy(DIRECTION, tiles.type, blocks.type)  # type: ignore[attr-defined]
    gl.inline_asm(form[0], form[1], operands)


@gluon.jit
def load(
    arrays: gl.tuple, tiles: gl.tuple, at: gl.tuple, barrier: gl.shared_memory_descriptor, wanted: gl.tensor
) -> None:
    """Start to copy one block of each array to its tile; `barrier` flips when all have come."""
    publish()  # after a bare barrier, the copy can overtake a warp's last load from the tile
    if wanted:
        _copy("load", arrays, tiles, at, barrier)


@gluon.jit
def load_all(loads: gl.tuple) -> None:
    """Each is the arguments of a `load`."""
    for n in gl.static_range(len(loads)):
        load(*loads[n])


@gluon.jit
def prefetch_all(loads: gl.tuple) -> None:
    """Bring what these loads will copy into the L2 cache."""
    for n in gl.static_range(len(loads)):
        if loads[n][4]:
            _copy("prefetch", *loads[n][:3], 0)


@gluon.jit
def store(arrays: gl.tuple, tiles: gl.tuple, at: gl.tuple) -> None:
    """Start to store published tiles, which stay busy until `wait_for_stores`."""
    _copy("store", arrays, tiles, at, 0)


@gluon.jit
def add(arrays: gl.tuple, tiles: gl.tuple, at: gl.tuple) -> None:
    """`store`, adding to what this program has stored there."""
    _copy("add", arrays, tiles, at, 0)


@gluon.jit
def put_and_store(array: gl.tensor, at: gl.tuple, staging: Tile, x: gl.tensor) -> None:
    put(staging, x)
    publish()
    store((array,), (staging,), at)


@gluon.jit
def wait_for_stores(PENDING: gl.constexpr = 0) -> None:
    """Wait until the staging tiles of all but the last PENDING stores may be written again."""
    store_wait(PENDING)
    gl.barrier()
