"""From the maps of stretches.py to the state that enters each stretch."""

import triton
import triton.language as tl

from .arrays import identity
from .plans import Buffer, Compute, Exchange, Job, Launch, Plan
from .products import dot
from .tiles import block_columns, load_matrix, load_vector, state_block, store_matrix

PIECE_ELEMENTS = 4096  # of M, in registers at once


@triton.jit
def chain(
    maps_ptr: tl.tensor,  # each stretch's M
    added_ptr: tl.tensor | None,  # each stretch's N
    first_ptr: tl.tensor | None,
    entering_ptr: tl.tensor,
    last_ptr: tl.tensor,
    stretches: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,  # at least K
    BLOCK_V: tl.constexpr,
    PIECE: tl.constexpr,  # how many columns of M to multiply at once, or 0 if it is a diagonal
    REVERSE: tl.constexpr,
) -> None:
    """Walk one head and one block of V through the stretches. After a reset M is 0, and ends a NaN too."""
    head, _, keys, values = state_block(tl.program_id(0), K, V, BLOCK_K, BLOCK_V)
    S = load_matrix(first_ptr, head, keys, values)
    for step in range(stretches):
        place = head * stretches + (stretches - 1 - step if REVERSE else step)
        store_matrix(entering_ptr, place, keys, values, S)
        N = load_matrix(added_ptr, place, keys, values)
        if PIECE == 0:
            M = load_vector(maps_ptr, place, keys)[:, None]
            S = tl.where(M == 0, 0.0, M * S) + N
        else:
            S, size = N, 0.0
            tl.debug_barrier()  # the pieces of S come back from memory, since registers cannot be indexed
            for piece in range(tl.cdiv(K, PIECE)):
                inner = block_columns(piece, PIECE, K)
                M = load_matrix(maps_ptr, place, keys, inner)
                S, size = S + dot(M, load_matrix(entering_ptr, place, inner, values)), size + tl.sum(tl.abs(M))
            S = tl.where(size == 0, N, S)
    store_matrix(last_ptr, head, keys, values, S)


def entering(job: Job, summary: Plan, state: str, name: str, reverse: bool, exchange: bool) -> Plan:
    """From the `state` that a pass starts with, the one that enters each stretch, under this `name`."""
    if job.documents:
        return [Compute(name, lambda xp, x: xp.swapaxes(x, 1, 2), (state,))]
    if job.stretches == 1 and not exchange:
        return [Compute(name, lambda _, x: x[:, :, None], (state,))]
    width = job.K if job.recurrence.low_rank else 1
    across_devices: Plan = [
        Compute("identity", lambda xp: identity(xp, (job.batch, job.H, job.K, width), xp.float32)),
        _launch(job, None, "identity", job.states("dropped", width), "whole M", reverse),
        _launch(job, "N", state, job.states("dropped"), "whole N", reverse),
        Exchange(state, "whole M", "whole N", reverse),
    ]
    return [*summary, *across_devices * exchange, _launch(job, "N", state, job.states(name), "dropped", reverse)]


def _launch(job: Job, added: str | None, first: str, states: Buffer, last: str, reverse: bool) -> Launch:
    V, block_k, block_v = states.shape[-1], max(16, triton.next_power_of_2(job.K)), 16
    writes = {"entering_ptr": states, "last_ptr": Buffer(last, (job.batch, job.H, job.K, V), "float32")}
    scalars = {"stretches": job.stretches, "K": job.K, "V": V, "BLOCK_K": block_k, "BLOCK_V": block_v}
    scalars |= {"PIECE": min(block_k, PIECE_ELEMENTS // block_k) if job.recurrence.low_rank else 0, "REVERSE": reverse}
    reads = {"maps_ptr": "M", "added_ptr": added, "first_ptr": first}
    return Launch(chain, (job.heads * triton.cdiv(V, block_v),), reads, writes, scalars)
