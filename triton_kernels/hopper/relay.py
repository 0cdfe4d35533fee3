"""Time cut into legs, which a head's programs run one after another.

With a few more heads than the GPU holds, the last would run alone for as long as all the others took. Short legs fill
the GPU until the end. The grid's third axis counts them, and the state passes between them in place.

`relay_ptr` holds two counters for each head: the legs that have started, and the threads that have finished. A program
takes its leg when it starts, so the one that it waits for is already running, in whatever order the GPU starts them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..stretches import part, stretch
from . import ptx
from .fragments import SIZE, WARPGROUP


@gluon.jit
def take_over(
    relay_ptr: gl.tensor | None,
    packing_ptrs: gl.tuple | None,
    chunks: gl.tensor,
    H: gl.constexpr,
    REVERSE: gl.constexpr,
) -> gl.tuple:
    """This program's first chunk and the chunk after its last, once its state is there. A row has H programs."""
    if relay_ptr is None:
        return stretch(chunks, SIZE, packing_ptrs, gl.program_id(0) // H)
    else:
        counters, legs = relay_ptr + 2 * gl.program_id(0), gl.num_programs(2)
        leg = gl.atomic_add(counters, 1, sem="relaxed")
        # The shuffle shows the assembler that the loop over chunks cannot diverge.
        leg = gl.inline_asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [leg], gl.int32)
        gl.inline_asm(ptx.wait_for_count(), "l,r", [counters + 1, WARPGROUP * leg])
        return part(chunks, SIZE, legs - 1 - leg if REVERSE else leg, legs)


@gluon.jit
def hand_over(relay_ptr: gl.tensor | None) -> None:
    if relay_ptr is not None:
        gl.inline_asm("red.release.gpu.global.add.u32 [$0], 1;", "l", [relay_ptr + 2 * gl.program_id(0) + 1])
