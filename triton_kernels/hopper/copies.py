"""Tiles between global and shared memory, through the copy engine.

Tensors arrive as descriptors of [batch, T, H * 64] arrays with [1, 64, 64] blocks. Past the last token, the engine
reads zeros, which are inert, and writes nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from . import ptx
from .tiles import SIZE, Tile, first_column, publish, put, registers, row_index, view


@gluon.jit
def chunk_at(chunk: gl.tensor, H: gl.constexpr):
    """The coordinates of a chunk of this program's head."""
    return gl.program_id(0) // H, chunk * SIZE, gl.program_id(0) % H * SIZE


@gluon.jit
def _state_rows(state_ptr: gl.tensor):
    return state_ptr + (gl.program_id(0).to(gl.int64) * SIZE + row_index()) * SIZE + first_column()


@gluon.jit
def load_state(state_ptr: gl.tensor):
    """This program's state. `gl.load` would pass it through shared memory, of which there is none to spare."""
    return gl.inline_asm(ptx.move_floats(True), ("=&f", "l"), [_state_rows(state_ptr)], registers(SIZE, False))


@gluon.jit
def store_state(state_ptr: gl.tensor, state: gl.tensor):
    gl.inline_asm(ptx.move_floats(False), ("f", "l"), [state, _state_rows(state_ptr)])


@gluon.jit
def new_barrier():
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    return barrier


@gluon.constexpr_function
def _bytes(descriptors: gl.tuple_type) -> int:
    return sum(descriptor.block_type.nbytes for descriptor in descriptors.types)


@gluon.jit
def fetch(descriptors: gl.tuple, tiles: gl.tuple, at: gl.tuple, barrier: gl.shared_memory_descriptor, wanted: gl.tensor):
    """Start to copy one block of each descriptor to its tile; `barrier` flips when all have come."""
    gl.barrier()
    if wanted:
        mbarrier.expect(barrier, _bytes(descriptors.type))
        for n in gl.static_range(len(descriptors)):
            tma.async_load(descriptors[n], at, barrier, view(tiles[n]))


@gluon.jit
def send(descriptor: tma.tensor_descriptor, at: gl.tuple, staging: Tile, x: gl.tensor):
    """Start to store x through `staging`, which stays busy until `reclaim`."""
    put(staging, x)
    publish()
    tma.async_store(descriptor, at, view(staging))


@gluon.jit
def reclaim(PENDING: gl.constexpr = 0):
    """Wait until the staging tiles of all but the last PENDING stores may be written again."""
    tma.store_wait(PENDING)
    gl.barrier()
