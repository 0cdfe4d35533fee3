"""What both passes of RWKV7 on Hopper need for heads up to 128 wide, which have two blocks of K and two of V.

One warpgroup still walks a whole head, with twice the tiles, so it has a multiprocessor to itself. The state would fill
half of its registers. It stays in `last_ptr` instead, where the L2 cache holds it, and is updated in place. Its
four tiles lie there one after another, each in the order of `ptx.move_registers`.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..stretches import own
from . import ptx, tma
from .decay import is_harsh, log_w_tiles, split_log_w
from .fragments import SIZE, THREADS, WARPGROUP, pack, registers, unpack
from .packing import Words, delete_masked
from .parts import put_all
from .rwkv7_operands import harsh_operands
from .tiles import all_as, get, layout, nth, tr
from .tma import chunk_at

INPUTS = layout(log_w=2, raw=4)  # for each block of K. raw: r, k, a and b


@gluon.jit
def _own_floats(state_ptr: gl.tensor, n: gl.tensor) -> gl.tensor:
    thread, tile = gl.arange(0, WARPGROUP, THREADS), 4 * own(gl.program_id(0)).to(gl.int64) + n
    return state_ptr + tile * SIZE * SIZE + (thread // 32 * (16 * SIZE) + thread % 32 * 4)  # a warp has 16 rows


@gluon.jit
def load_rows(state_ptr: gl.tensor, j: gl.tensor) -> gl.tuple:
    """The state's two tiles in block j of K."""
    state = ()
    for n in gl.static_range(2):
        places = _own_floats(state_ptr, 2 * j + n)
        state += (gl.inline_asm(ptx.move_registers(True), ("=&f", "l"), [places], registers(SIZE, False)),)
    return state


@gluon.jit
def store_rows(state_ptr: gl.tensor, j: gl.tensor, state: gl.tuple) -> None:
    for n in gl.static_range(2):
        gl.inline_asm(ptx.move_registers(False), ("f", "l"), [state[n], _own_floats(state_ptr, 2 * j + n)])


@gluon.jit
def scaled(state: gl.tuple, factor: gl.tensor) -> gl.tuple:
    return state[0] * factor[:, None], state[1] * factor[:, None]


@gluon.jit
def input_tiles(inputs: gl.tuple, DTYPES: gl.constexpr, j: gl.tensor) -> gl.tuple:
    """For block j of K, the tiles that log_w, r, k, a and b arrive in, and `W`."""
    own = nth(inputs, j, INPUTS)
    Wraw, W = log_w_tiles(own.log_w, DTYPES[0])
    return (Wraw,) + all_as(own.raw, DTYPES[1]), W


@gluon.jit
def prepare(inputs: gl.tuple, DTYPES: gl.constexpr, words: Words | None) -> gl.tensor:
    """Make both blocks of K ready, and tell whether either is harsh."""
    harsh = False
    for j in tl.range(2, disable_licm=True):
        arrived, W = input_tiles(inputs, DTYPES, j)
        delete_masked(arrived, words)
        split_log_w(arrived[0], W)
        harsh |= is_harsh(W)
    return harsh


@gluon.jit
def put_harsh(
    j: gl.tensor, W: gl.tuple, raw: gl.tuple, targets: gl.tuple, scratch: gl.tuple, waiting: gl.tuple
) -> gl.tuple:
    """Put block j's R, K, A and B. The second block returns the last so many scores, with the first's `waiting`."""
    (found, (R, B, A, K)), sums = harsh_operands(W, raw, scratch, 4 - len(waiting)), ()
    if j == 0:
        put_all(waiting, found)
    for n in gl.static_range(len(waiting)):
        sums += (pack(get(waiting[n]) + unpack(found[n])),)
    gl.barrier()
    put_all((tr(targets[0]), tr(targets[1]), tr(targets[2]), tr(targets[3])), (R, K, A, B))
    return sums


@gluon.jit
def load_keys(
    arrays: gl.tuple,
    inputs: gl.tuple,
    DTYPES: gl.constexpr,
    chunk: gl.tensor,
    H: gl.constexpr,
    barrier: gl.shared_memory_descriptor,
    wanted: gl.tensor,
) -> None:
    for j in gl.static_range(2):
        tma.load(arrays, input_tiles(inputs, DTYPES, j)[0], chunk_at(chunk, H, j), barrier, wanted)
