"""Decoding: a few tokens of any of recurrences.py, one by one, with the state read and written once."""

import triton
import triton.language as tl

from . import packing
from .decay import exp
from .packing import DELETED, is_reset
from .plans import Buffer, Job, Launch, Plan
from .retention import head_constants
from .tiles import load_matrix, load_vector, state_block, store_matrix, store_vector

MOST_TOKENS = 8
BLOCK = 4096  # elements of the state a program


@triton.jit
def step(
    r_ptr: tl.tensor,
    log_w_ptr: tl.tensor | None,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    a_ptr: tl.tensor | None,
    b_ptr: tl.tensor | None,
    u_ptr: tl.tensor | None,
    constants_ptr: tl.tensor | None,  # retention's log_gamma and scale
    packing_ptr: tl.tensor | None,  # all tokens are one chunk
    state_ptr: tl.tensor,  # updated in place
    out_ptr: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,  # at least K
    BLOCK_V: tl.constexpr,
    DECAY: tl.constexpr,
    LOW_RANK: tl.constexpr,
    BONUS: tl.constexpr,
) -> None:
    head, _, keys, values = state_block(tl.program_id(0), K, V, BLOCK_K, BLOCK_V)
    S = load_matrix(state_ptr, head, keys, values)
    for t in range(T):
        token, present = tl.cast(head // H, tl.int64) * T + t, True
        if packing_ptr is not None:
            word = tl.load(packing_ptr + token)
            S, present = tl.where(is_reset(word, t), 0.0, S), word & DELETED == 0
        row = token * H + head % H
        r, k = load_vector(r_ptr, row, keys)[:, None], load_vector(k_ptr, row, keys)[:, None]
        added = k * load_vector(v_ptr, row, values)[None, :]
        if LOW_RANK:
            a, b = load_vector(a_ptr, row, keys)[:, None], load_vector(b_ptr, row, keys)[:, None]
            added += b * tl.sum(a * S, 0)[None, :]
        if DECAY == "channel":
            log_w, scale = load_vector(log_w_ptr, row, keys)[:, None], 1.0
        else:
            log_w, scale = head_constants(constants_ptr, head)
        stepped = exp(log_w) * S + added
        out = tl.sum(r * (S + load_vector(u_ptr, head, keys)[:, None] * added if BONUS else stepped), 0)
        store_vector(out_ptr, row, values, tl.where(present, out * scale, 0.0))
        S = tl.where(present, stepped, S)
    store_matrix(state_ptr, head, keys, values, S)


def plan(job: Job) -> Plan:
    recurrence, block_k = job.recurrence, triton.next_power_of_2(job.K)
    block_v = min(triton.next_power_of_2(job.V), BLOCK // block_k)
    reads = {f"{name}_ptr": name for name in ("log_w", "k", "v", "a", "b", "u", "constants")}
    reads |= {"r_ptr": recurrence.query, "packing_ptr": "words"}
    state = Buffer("final_state", (job.batch, job.H, job.K, job.V), "float32", "initial_state")
    scalars = {"T": job.T, "H": job.H, "K": job.K, "V": job.V, "BLOCK_K": block_k, "BLOCK_V": block_v}
    scalars |= {"DECAY": recurrence.decay, "LOW_RANK": recurrence.low_rank, "BONUS": recurrence.bonus}
    grid, writes = (job.heads * triton.cdiv(job.V, block_v),), {"state_ptr": state, "out_ptr": job.like("out", "v")}
    return [packing.plan(job.T), Launch(step, grid, reads, writes, scalars)]
