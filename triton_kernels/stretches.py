"""Time cut into stretches, which run side by side when there are too few heads to fill the GPU.

The grid's second axis counts the stretches, and states are [batch, H, stretches, K, V]. A stretch maps the state that
enters it to M S + N. M is a matrix in RWKV7, and one column, the diagonal, in the other recurrences. In reverse the
state's gradient follows a map of the same form.

The kernels' functions here only compute on indices, so Triton and Gluon kernels both call them.
"""

import triton
import triton.language as tl

from . import documents
from .arrays import identity
from .plans import Compute, Job, Plan

UNIT = tl.constexpr(256)  # a stretch is a whole number of these tokens, and so of every kernel's chunks
FEWEST = 4  # stretches: with fewer, the summaries cost about what they save
RESIDENT_WARPS = 8  # of these kernels, on one multiprocessor


def whole_parts(T: int, wanted: int) -> int:
    """How many parts of whole units time falls into, up to so many. None of them is empty."""
    units = triton.cdiv(T, UNIT.value)
    return triton.cdiv(units, triton.cdiv(units, wanted))


def count(job: Job, warps: int, fewest: int = FEWEST) -> int:
    """How many stretches, each walked by so many warps, fill the GPU."""
    wanted = min(RESIDENT_WARPS * job.gpu.multiprocessors // warps, triton.cdiv(job.T, UNIT.value))
    return 1 if wanted < fewest else whole_parts(job.T, wanted)


def origins(job: Job) -> Plan:
    """The states to walk from: M is the walk from the `identity` with no values, and N the walk from the `origin`."""
    return [
        Compute("identity", lambda xp: identity(xp, job.states("", job.K).shape, xp.float32)),
        Compute("origin", lambda xp: xp.zeros(job.states("").shape, dtype=xp.float32)),
    ]


@triton.jit
def part(chunks: tl.tensor, CHUNK: tl.constexpr, n: tl.tensor, count: tl.tensor) -> tl.tuple:
    length = tl.cdiv(tl.cdiv(chunks, UNIT // CHUNK), count) * (UNIT // CHUNK)
    return n * length, tl.minimum(n * length + length, chunks)


@triton.jit
def stretch(
    chunks: tl.tensor, CHUNK: tl.constexpr, packing_ptrs: tl.tuple | None = None, row: tl.tensor = 0
) -> tl.tuple:
    """This program's first chunk, and the chunk after its last."""
    if documents.are_given(packing_ptrs):
        start, stop, _, _ = documents.borders(packing_ptrs, row)
        return start // CHUNK, tl.cdiv(tl.maximum(stop, start + 1), CHUNK)
    else:
        return part(chunks, CHUNK, tl.program_id(1), tl.num_programs(1))


@triton.jit
def own(head: tl.tensor) -> tl.tensor:
    """The number of this stretch's state, among those of all heads."""
    return head * tl.num_programs(1) + tl.program_id(1)
