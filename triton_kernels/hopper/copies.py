"""Tiles between global and shared memory, through the copy engine.

Tensors arrive as descriptors of [batch, T, H, width] arrays with [1, 64, 1, 64] blocks. Past the last token or
channel, the engine reads zeros, which are inert, and writes nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..stretches import own
from . import ptx
from .tiles import SIZE, Tile, first_column, publish, put, registers, row_index, zeros


@gluon.jit
def chunk_at(chunk: gl.tensor, H: gl.constexpr, block: gl.tensor = 0, PROGRAMS: gl.constexpr = 1) -> gl.tuple:
    """The coordinates of a chunk of this program's head, which has so many, and of a block of its channels."""
    head = gl.program_id(0) // PROGRAMS
    return head // H, chunk * SIZE, head % H, gl.to_tensor(block * SIZE)


@gluon.jit
def _state_rows(state_ptr: gl.tensor, number: gl.tensor | None, VALUES: gl.constexpr) -> gl.tensor:
    number = own(gl.program_id(0)) if number is None else number
    rows = (number // VALUES).to(gl.int64) * SIZE + row_index()
    return state_ptr + (rows * VALUES + number % VALUES) * SIZE + first_column()


@gluon.jit
def load_state(state_ptr: gl.tensor | None, number: gl.tensor | None = None, VALUES: gl.constexpr = 1) -> gl.tensor:
    """A tile of states that are VALUES tiles wide, by default this program's only one. Or zeros.

    `gl.load` would pass it through shared memory, of which none is spare.
    """
    if state_ptr is None:
        return zeros()
    else:
        rows = _state_rows(state_ptr, number, VALUES)
        return gl.inline_asm(ptx.move_floats(True), ("=&f", "l"), [rows], registers(SIZE, False))


@gluon.jit
def store_state(
    state_ptr: gl.tensor, state: gl.tensor, number: gl.tensor | None = None, VALUES: gl.constexpr = 1
) -> None:
    gl.inline_asm(ptx.move_floats(False), ("f", "l"), [state, _state_rows(state_ptr, number, VALUES)])


@gluon.jit
def load_vector(ptr: gl.tensor, n: gl.tensor) -> gl.tensor:
    """The n-th vector of 32-bit values."""
    places = ptr + n.to(gl.int64) * SIZE + row_index()
    return gl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [places], ptr.dtype.element_ty, False, 1)


@gluon.jit
def store_vector(ptr: gl.tensor, n: gl.tensor, x: gl.tensor) -> None:
    places = ptr + n.to(gl.int64) * SIZE + row_index()
    gl.inline_asm("st.global.b32 [$0], $2; st.global.b32 [$1], $3;", ("l", "r"), [places, x])


@gluon.jit
def new_barrier(FETCHES: gl.constexpr = 1) -> gl.shared_memory_descriptor:
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=FETCHES)
    return barrier


@gluon.jit
def addresses(descriptors: gl.tuple, KERNEL: gl.constexpr) -> gl.tuple:
    """The addresses of descriptors, which must be the first parameters of the kernel with this name."""
    RANK: gl.constexpr = len(descriptors[0].block_shape)
    found = ()
    for n in gl.static_range(len(descriptors)):
        found += (gl.inline_asm(ptx.descriptor_address(KERNEL, n, RANK), "=l", [], gl.int64, is_pure=True),)
    return found


@gluon.jit
def _copy(DIRECTION: gl.constexpr, arrays: gl.tuple, tiles: gl.tuple, at: gl.tuple, barrier: gl.base_value) -> None:
    indices = ()
    for n in gl.static_range(len(tiles)):
        indices += (tiles[n].index,)
    form: gl.constexpr = ptx.copy(DIRECTION, tiles.type, len(at))
    gl.inline_asm(form[0], form[1], arrays + indices + at + (tiles[0].memory, barrier))


@gluon.jit
def fetch(
    arrays: gl.tuple, tiles: gl.tuple, at: gl.tuple, barrier: gl.shared_memory_descriptor, wanted: gl.tensor
) -> None:
    """Start to copy one block of each array to its tile; `barrier` flips when all have come."""
    publish()  # after a bare barrier, the copy can overtake a warp's last load from the tile
    if wanted:
        _copy("load", arrays, tiles, at, barrier)


@gluon.jit
def fetch_all(fetches: gl.tuple) -> None:
    """Each is the arguments of a `fetch`."""
    for n in gl.static_range(len(fetches)):
        fetch(*fetches[n])


@gluon.jit
def prefetch_all(fetches: gl.tuple) -> None:
    """Bring what these fetches will copy into the L2 cache."""
    for n in gl.static_range(len(fetches)):
        if fetches[n][4]:
            _copy("prefetch", *fetches[n][:3], 0)


@gluon.jit
def store(arrays: gl.tuple, tiles: gl.tuple, at: gl.tuple) -> None:
    """Start to store published tiles, which stay busy until `reclaim`."""
    _copy("store", arrays, tiles, at, 0)


@gluon.jit
def send(array: gl.tensor, at: gl.tuple, staging: Tile, x: gl.tensor) -> None:
    put(staging, x)
    publish()
    store((array,), (staging,), at)


@gluon.jit
def reclaim(PENDING: gl.constexpr = 0) -> None:
    """Wait until the staging tiles of all but the last PENDING stores may be written again."""
    tma.store_wait(PENDING)
    gl.barrier()
