"""RWKV6's plans on Hopper: one kernel each way.

Each block of K has a partial sum of the results along V, and the other way round.
"""

import triton

from .. import stretches
from ..arrays import padded
from ..plans import ZEROS, Buffer, Compute, Job, Plan, update
from . import plans
from .plans import TILE, Tiling, saved_tiles
from .rwkv6 import rwkv6_backward, rwkv6_forward, rwkv6_summary

INPUTS, SAVED = ("r", "log_w", "k", "v"), ("saved_S", "saved_P")


def suits(job: Job) -> bool:
    return plans.suits(job) and job.recurrence.bonus and not job.recurrence.low_rank


def count_stretches(job: Job) -> int:
    return stretches.count(job, 4 * _tiling(job).programs)


def summary(job: Job, reverse: bool) -> Plan:
    tiling, inputs = _tiling(job), ("log_w", "r", "dout") if reverse else ("log_w", "k", "v")
    return tiling.summary(rwkv6_summary, inputs, KEYS=tiling.keys, VALUES=tiling.values, REVERSE=reverse)


def forward(job: Job, save: bool) -> Plan:
    tiling = _tiling(job)
    saved = (saved_tiles(job, name, tiling.keys * tiling.values) for name in SAVED if save)
    outputs = _partials(job.like("out", "v"), tiling.keys), *saved
    return [*_walk(job, rwkv6_forward, {}, {"outputs": outputs}), _sum(job, "out")]


def backward(job: Job) -> Plan:
    tiling = _tiling(job)
    gradients = (_partials(x, tiling.keys if x.name == "dv" else tiling.values) for x in job.gradients(*INPUTS))
    shape = job.batch, job.H, tiling.keys, tiling.values * job.stretches, TILE
    writes = {
        "gradients": tuple(gradients),
        "du_ptr": Buffer("du", shape, "float32", ZEROS if tiling.legs > 1 else None),
    }
    return [
        *_walk(job, rwkv6_backward, {"residuals": ("dout", *SAVED)}, writes),
        *(_sum(job, f"d{name}") for name in INPUTS),
        update("du", lambda _, partials: partials.sum(3).reshape(job.batch, job.H, -1)[..., : job.K]),
    ]


def _tiling(job: Job) -> Tiling:
    return Tiling(job, triton.cdiv(job.K, TILE), triton.cdiv(job.V, TILE))


def _walk(job: Job, kernel: triton.JITFunction, reads: dict, writes: dict) -> Plan:
    tiling, reads = _tiling(job), reads | {"inputs": INPUTS, "u_ptr": "u"}
    u = update("u", lambda xp, u: padded(xp, u, tiling.keys * TILE))
    return [u, *tiling.walk(kernel, reads, writes, KEYS=tiling.keys, VALUES=tiling.values)]


def _partials(x: Buffer, count: int) -> Buffer:
    return Buffer(x.name, (x.shape[0] * count, *x.shape[1:]), x.dtype)


def _sum(job: Job, name: str) -> Compute:
    return update(name, lambda _, partials: partials.reshape(job.batch, -1, *partials.shape[1:]).sum(1))
