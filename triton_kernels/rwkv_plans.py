"""The plans of the portable kernels for a decay in each channel.

The scores, a scan forward, the same scan in reverse, then the other gradients for all chunks at once.
"""

import dataclasses
import functools
from typing import NamedTuple

import triton
import triton.language as tl

from . import levels, portable, stretches
from .careful import may_be_careful
from .plans import Buffer, Compute, Job, Plan, update
from .portable import Blocks, for_each, operand_dtype
from .rwkv_gradients import REDONE, rwkv_gradients
from .rwkv_scan import rwkv_scan
from .rwkv_scores import rwkv_scores
from .stacks import ROWS

SCORES = "saved_rk", "saved_ak", "saved_rb", "saved_Inv"
DECAYED = ("saved_R", "saved_A"), ("saved_K", "saved_B"), "saved_decay"


class Config(NamedTuple):
    scores: Blocks
    scan: Blocks
    gradients: Blocks
    fused: bool  # whether the scan forms the scores itself, which spares inference their memory
    decayed: bool  # whether the queries and keys are decayed once, in memory, for the scan's many blocks of V


def config(job: Job) -> Config:
    """Tile sizes, tuned on an H100. They fit in the 99 KB that every supported GPU has."""
    chunk, widest, low_rank = ROWS.value // _height(job), max(job.K, job.V), job.recurrence.low_rank
    k, light, decayed = 32 if widest <= 32 else 64, operand_dtype(job) == "bfloat16", job.V > 128
    scan = Blocks(chunk, k, 64, 4, 2)
    if decayed and job.K > 64:
        scan = Blocks(chunk, k, 64, 4, 3 if light else 2)
    elif not low_rank and not light:
        scan = Blocks(chunk, k, 64, 4) if widest <= 64 else Blocks(chunk, 32, 64, 4, 2)
    gradients = Blocks(chunk, k if light and (job.gpu.compute_capability == 90 or low_rank) else 32, k, 4, 2)
    return Config(Blocks(chunk, k, 64, 4), scan, gradients, light and widest <= 64, decayed)


def suits(job: Job) -> bool:
    return job.recurrence.decay == "channel"


def count_stretches(job: Job) -> int:
    blocks = config(job).scan
    return stretches.count(job, job.heads * triton.cdiv(job.V, blocks.v) * blocks.warps)


def summary(job: Job, reverse: bool) -> Plan:
    values = "dout" if reverse else "v"
    if not job.recurrence.low_rank:
        return _scan(job, values, None, False, reverse, last_ptr=job.states("N"), maps_ptr=job.states("M", 1))
    square, shape = dataclasses.replace(job, V=job.K), job.like("", "k").shape
    return [
        *([] if reverse else _ahead(job)),
        Compute("no_values", lambda xp, v: xp.zeros(shape, dtype=v.dtype), (values,)),
        *stretches.origins(job),
        *_scan(square, "no_values", "identity", True, reverse, last_ptr=square.states("M")),
        *_scan(job, values, "origin", True, reverse, last_ptr=job.states("N")),
    ]


def forward(job: Job, save: bool) -> Plan:
    fused, results = config(job).fused, {"out_ptr": job.like("out", "v"), "last_ptr": job.states("last")}
    saved = _for_gradients(job, "saved_S", "saved_U") | {"score_ptrs": _scores(job) if fused else None}
    writes = results | saved if save else results
    return [*([] if fused else _ahead(job)), *_scan(job, "v", "first", not fused, False, **writes)]


def backward(job: Job) -> Plan:
    blocks, (stacks, masks), height = config(job).gradients, _stacks(job), _height(job)
    scanned = {"out_ptr": job.like("dv", "v"), "last_ptr": job.states("last")} | _for_gradients(job, "dS", "dX")
    reads = stacks | {"value_ptrs": ("v", "saved_U")[:height], "dout_ptrs": ("dout", "dX")[:height]}
    reads |= {"state_ptrs": ("saved_S", "dS")}
    results = {"dquery_ptrs": stacks["query_ptrs"], "dkey_ptrs": stacks["key_ptrs"], "dlog_w_ptrs": ("log_w",)}
    fresh = {parameter: job.gradients(*names) for parameter, names in results.items()}
    du = {"du_ptr": for_each(job, blocks.chunk, "du", job.K, "float32") if job.recurrence.bonus else None}
    count = job.heads * triton.cdiv(job.places, blocks.chunk) * triton.cdiv(job.K, blocks.k)
    plan = [*_scan(job, "dout", "first", True, True, **scanned), masks]
    plan += portable.launch(job, rwkv_gradients, blocks, (count,), reads, fresh | du)
    if may_be_careful(height, getattr(tl, operand_dtype(job))):
        again = {name: tuple(dataclasses.replace(x, start=x.name) for x in each) for name, each in fresh.items()}
        reads, grid = reads | {"inverse_ptr": "saved_Inv"}, (triton.cdiv(count, REDONE.value),)
        plan += portable.launch(job, rwkv_gradients, blocks, grid, reads, again, count=count)
    return [*plan, update("du", lambda _, partials: partials.reshape(job.batch, job.H, -1, job.K).sum(2))]


def _height(job: Job) -> int:
    """Of the stacks of stacks.py."""
    return 2 if job.recurrence.low_rank else 1


def _stacks(job: Job) -> tuple[dict, Compute]:
    """What all three kernels read, and the step that makes their masks."""
    height, reads = _height(job), {"log_w_ptr": "log_w", "u_ptr": "u", "masks_ptr": "masks"}
    stacks = {"query_ptrs": (job.recurrence.query, "a")[:height], "key_ptrs": ("k", "b")[:height]}
    return reads | stacks, Compute("masks", functools.partial(levels.masks, height=height, bonus=job.recurrence.bonus))


def _for_gradients(job: Job, states: str, solved: str) -> dict:
    """What a scan leaves to them."""
    U = Buffer(solved, job.like("", "v").shape, operand_dtype(job)) if job.recurrence.low_rank else None
    return {"states_ptr": for_each(job, config(job).scan.chunk, states, job.K * job.V), "solved_ptr": U}


def _scores(job: Job) -> tuple[Buffer, ...]:
    chunk = config(job).scores.chunk
    return tuple(for_each(job, chunk, name, chunk**2) for name in SCORES[: _height(job) ** 2])


def _ahead(job: Job) -> Plan:
    """What the scans read in place of working it out."""
    blocks, (reads, masks), decayed = config(job).scores, _stacks(job), None
    if config(job).decayed:
        shape, dtype = job.like("", "k").shape, operand_dtype(job)
        stacks = (tuple(Buffer(name, shape, dtype) for name in names[: _height(job)]) for names in DECAYED[:2])
        decayed = *stacks, for_each(job, blocks.chunk, DECAYED[2], job.K, "float32")
    writes = {"score_ptrs": _scores(job), "decayed_ptrs": decayed}
    return [
        masks,
        *portable.launch(job, rwkv_scores, blocks, (job.heads * triton.cdiv(job.places, blocks.chunk),), reads, writes),
    ]


def _scan(job: Job, values: str, first: str | None, ahead: bool, reverse: bool, **writes: object) -> Plan:
    blocks, (reads, masks) = config(job).scan, _stacks(job)
    reads |= {"v_ptr": values, "first_ptr": first}
    reads |= {"known_score_ptrs": SCORES, "decayed_ptrs": DECAYED} if ahead else {}
    grid = job.heads * triton.cdiv(job.V, blocks.v), job.stretches
    return [masks, *portable.launch(job, rwkv_scan, blocks, grid, reads, writes, REVERSE=reverse)]
