"""The plans for a constant decay: one scan gives the output and, on other arguments, each of dq, dk and dv.

The two parameters come as one array, `constants` [batch, H, 2], and so do their gradients.
"""

import dataclasses
from typing import Any, NamedTuple

import triton

from . import chain, portable, stretches
from .plans import Buffer, Compute, Job, Plan, update
from .portable import Blocks, operand_dtype
from .retention import INTERVAL, retention_head_gradients, retention_scan

# For light scans on an H100.
BRIEF = 4096  # tokens
SLIM = Blocks(64, 64, 16, 4, 4)  # for a brief walk, where the GPU has room for each head's four programs
SMALL = Blocks(32, 64, 64, 2, 3)  # four share a multiprocessor, where the usual two would leave a thin second wave


class Scan(NamedTuple):
    sequences: tuple[str, str, str]  # in the places of q, k and v
    out: Buffer | None
    reverse: bool
    first: str | None = None


def config(job: Job) -> Blocks:
    """Tile sizes for a scan that contracts K, tuned on an H100. Off Hopper, they fit in 99 KB."""
    K, packed, wide = job.K, job.packed, operand_dtype(job) == "float32"
    stages = 5 if packed else 3  # each load waits for its packing words, which take stages of their own
    if max(K, job.V) <= 32:
        return Blocks(16, 32, 32, 1, stages) if wide else Blocks(32, 32, 32, 1 if packed else 2, stages)
    if wide:
        return Blocks(16, 64, 64, 2, stages) if K <= 64 else Blocks(32, 128, 64, 4, 3 if packed else 2)
    if K <= 64:
        return Blocks(64, 64, 64, 4, stages)
    if not job.gpu.hopper:
        return Blocks(32, 128, 128, 8, 7 if packed else 4)
    return Blocks(64, 128, 128, 8, stages) if K <= 128 else Blocks(32, 256, 128, 8, stages)


def suits(job: Job) -> bool:
    return job.recurrence.decay == "constant"


def count_stretches(job: Job) -> int:
    warps = job.heads * config(job).programs(job) * config(job).warps
    return 1 if _brief(job) else stretches.count(job, warps, 3 if operand_dtype(job) == "float32" else stretches.FEWEST)


def summary(job: Job, reverse: bool) -> Plan:
    scan = Scan(("k", "q", "dout") if reverse else ("q", "k", "v"), None, reverse)
    return _launch(job, [scan], maps_ptr=job.states("M", 1), last_ptr=job.states("N"))


def forward(job: Job, save: bool) -> Plan:
    scan, last = Scan(("q", "k", "v"), job.like("out", "v"), False, "first"), job.states("last")
    replay = save and _together(job) == 3 and (INTERVAL.value < job.T or job.has_state)
    states = portable.for_each(job, INTERVAL.value, "saved_S", job.K * job.V) if replay else None
    # Whoever gives no state may want none. If it outweighs the inputs, it gets a launch that a compiler can drop.
    apart = not job.has_state and job.K > 64 and job.T * (job.K + job.V) <= job.K * job.V
    return [
        *_launch(job, [scan], last_ptr=None if apart else last, states_ptr=states),
        *(_launch(job, [scan._replace(out=None)], last_ptr=last) if apart else []),
        Compute("saved_state", lambda _, state: state, ("initial_state",)),
    ]


def backward(job: Job) -> Plan:
    together, (dq, dk, dv) = _together(job), job.gradients("q", "k", "v")
    scans = [
        Scan(("k", "q", "dout"), dv, True, "first"),
        Scan(("v", "dout", "q"), dk, True, "first.mT"),
        Scan(("dout", "v", "k"), dq, False, None if together == 3 else "entering.mT"),
    ]
    blocks = Blocks(32 if operand_dtype(job) == "float32" else 64, 64, 64, 4, 2)
    grid, count = (job.heads * blocks.programs(job), job.stretches), blocks.programs(job) * job.stretches
    reads = {"input_ptrs": ("q", "k", "v", "constants"), "dout_ptr": "dout"}
    reads |= {"initial_ptr": "entering", "dfinal_ptr": "first"}
    writes = {"dconstants_ptr": Buffer("dconstants", (job.batch, job.H, count, 2), "float32")}
    return [
        # A compiler can drop the first and the last of these launches, unless dq or dconstants needs them.
        *chain.entering(job, summary(job, False), "saved_state", "entering", False, False),
        *(Compute(f"{name}.mT", lambda _, x: x.mT, (name,)) for name in ("first", "entering")),
        *_launch(job, scans[:together], last_ptr=job.states("last") if job.has_state else None),
        *(step for scan in scans[together:] for step in _launch(job, [scan])),
        *portable.launch(job, retention_head_gradients, blocks, grid, reads, writes),
        update("dconstants", lambda _, partials: partials.sum(-2)),
    ]


def _brief(job: Job) -> bool:
    """Whether one walk through all of time ends before the launches for stretches would."""
    return job.gpu.hopper and _light(job) and job.K <= 64 and job.T <= BRIEF


def _light(job: Job) -> bool:
    """Whether memory alone is the limit."""
    return job.V <= 64 and operand_dtype(job) == "bfloat16" and not job.packed


def _blocks(job: Job, scans: int) -> Blocks:
    load = job.heads * job.stretches / job.gpu.multiprocessors
    if _brief(job) and load * scans * SLIM.programs(job) <= 1:
        return SLIM
    thin = scans == 1 and 2 < load <= 3
    return SMALL if job.gpu.hopper and _light(job) and 32 < job.K <= 64 and thin else config(job)


def _together(job: Job) -> int:
    """How many of the scans of dv, dk and dq share a launch. Replaying pays only where they are light."""
    return 1 if job.K != job.V or len(job.operand_dtypes) > 1 else 3 if _light(job) else 2


def _launch(job: Job, scans: list[Scan], **writes: Any) -> Plan:
    """Scans of the same types in one launch."""
    if scans[0].sequences[2] in ("q", "k"):
        job = dataclasses.replace(job, K=job.V, V=job.K)
    blocks, summarises, casts = _blocks(job, len(scans)), "maps_ptr" in writes, []
    names = tuple(zip(*(scan.sequences for scan in scans), strict=True))
    if job.K > 64 and operand_dtype(job) == "bfloat16" and not summarises:  # such tiles convert from float16 slowly
        casts = [Compute(f"bf16 {x}", lambda xp, y: xp.asarray(y, dtype=xp.bfloat16), (x,)) for x in sum(names, ())]
        names = tuple(tuple(f"bf16 {x}" for x in each) for each in names)
    reads: dict = {"input_ptrs": (*names, "constants"), "first_ptrs": tuple(scan.first for scan in scans)}
    reads |= {"states_ptr": "saved_S"} if len(scans) == 3 else {}
    shape = job.batch, job.T, job.H, triton.cdiv(job.K, blocks.k), job.V
    writes["out_ptrs"] = outs = tuple(dataclasses.replace(scan.out, shape=shape) for scan in scans if scan.out)
    flags = {"REVERSE": scans[0].reverse, "SKIP_END": summarises and not job.across_devices}
    grid = job.heads * len(scans) * blocks.programs(job), job.stretches
    launch = portable.launch(job, retention_scan, blocks, grid, reads, writes, **flags)
    return [*casts, *launch, *(update(out.name, lambda _, partials: partials.sum(-2)) for out in outs)]
