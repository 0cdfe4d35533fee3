"""RWKV7's plans on Hopper, for heads up to 128 wide: one kernel each way, which also summarises.

An array that is cut to one token reads as zeros, and drops what is written to it.
"""

import dataclasses
from typing import Any

from .. import stretches
from ..arrays import padded
from ..plans import Array, Buffer, Compute, Job, Plan
from . import plans
from .plans import TILE, Tiling, saved_tiles
from .rwkv7_plans import FEW_KEYS, INPUTS, SAVED
from .rwkv7_wide_backward import rwkv7_wide_backward
from .rwkv7_wide_forward import rwkv7_wide_forward

# A state of 2 x 2 tiles, cut into the axes that a tile's registers have, in two orders.
ROWS_AND_COLUMNS = {"key tile": 2, "warp": 4, "half": 2, "row": 8, "value tile": 2, "group": 8, "lane": 4, "pair": 2}
REGISTERS = {
    name: ROWS_AND_COLUMNS[name] for name in ("key tile", "value tile", "warp", "group", "row", "lane", "half", "pair")
}


def suits(job: Job) -> bool:
    return plans.suits(job) and job.recurrence.low_rank and job.K > FEW_KEYS and max(job.K, job.V) <= 2 * TILE


def count_stretches(job: Job) -> int:
    return stretches.count(job, 8 * job.heads)  # as many warps as its shared memory keeps out


def summary(job: Job, reverse: bool) -> Plan:
    def walk(values: str, first: str, last: str, width: int) -> Plan:
        if reverse:
            reads, writes = {"inputs": INPUTS, "residuals": (values, *SAVED)}, _dropped(job.gradients(*INPUTS))
            return _walk(job, rwkv7_wide_backward, first, last, width, reads, {"gradients": writes}, blocks=0)
        reads = {"inputs": tuple(values if name == "v" else name for name in INPUTS)}
        return _walk(job, rwkv7_wide_forward, first, last, width, reads, {"outputs": _dropped(_outputs(job))})

    return [
        Compute("no_values", lambda xp, v: xp.zeros_like(v[:, :1]), ("v",)),
        *stretches.origins(job),
        *walk("no_values", "identity", "M", job.K),
        *walk("dout" if reverse else "v", "origin", "N", job.V),
    ]


def forward(job: Job, save: bool) -> Plan:
    outputs = _outputs(job) if save else _outputs(job)[:1] + _dropped(_outputs(job)[1:])
    return _walk(job, rwkv7_wide_forward, "first", "last", job.V, {"inputs": INPUTS}, {"outputs": outputs})


def backward(job: Job) -> Plan:
    reads, writes = {"inputs": INPUTS, "residuals": ("dout", *SAVED)}, {"gradients": job.gradients(*INPUTS)}
    return _walk(job, rwkv7_wide_backward, "first", "last", job.V, reads, writes, blocks=2)


def _outputs(job: Job) -> tuple[Buffer, ...]:
    return job.like("out", "v"), *(saved_tiles(job, name, count) for name, count in zip(SAVED, (4, 1, 2), strict=True))


def _dropped(buffers: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
    return tuple(Buffer("dropped", (x.shape[0], 1, *x.shape[2:]), x.dtype) for x in buffers)


def _walk(job: Job, kernel: Any, first: str, last: str, width: int, reads: dict, writes: dict, **scalars: int) -> Plan:
    """The kernels keep the states in memory, in the order of their registers."""
    tiling, whole = Tiling(dataclasses.replace(job, K=2 * TILE, V=2 * TILE), 2, 2, wide=True), (2 * TILE, 2 * TILE)
    return [
        Compute("first", lambda xp, x: _reordered(xp, padded(xp, x, *whole), ROWS_AND_COLUMNS, REGISTERS), (first,)),
        *tiling.walk(kernel, reads, writes, **scalars),
        Compute(last, lambda xp, x: _reordered(xp, x, REGISTERS, ROWS_AND_COLUMNS)[..., : job.K, :width], ("last",)),
    ]


def _reordered(xp: Any, states: Array, old: dict[str, int], new: dict[str, int]) -> Array:
    sources, targets = tuple(1 + list(old).index(name) for name in new), tuple(range(1, 1 + len(new)))
    return xp.moveaxis(states.reshape(-1, *old.values()), sources, targets).reshape(states.shape)
