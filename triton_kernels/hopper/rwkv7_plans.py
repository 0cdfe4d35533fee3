"""RWKV7's plans on Hopper, for heads up to 64 wide: one kernel each way."""

from .. import stretches
from ..plans import Buffer, Job, Plan, update
from . import plans
from .plans import TILE, Tiling, saved_tiles
from .rwkv7_backward import rwkv7_backward
from .rwkv7_forward import rwkv7_forward
from .rwkv7_summary import rwkv7_summary

INPUTS, SAVED = ("r", "log_w", "k", "v", "a", "b"), ("saved_S", "saved_Inv", "saved_U")
FEW_KEYS = 16  # so few channels are far from orthogonal, and need the portable kernels' shorter chunks


def suits(job: Job) -> bool:
    return plans.suits(job) and job.recurrence.low_rank and job.K > FEW_KEYS and max(job.K, job.V) <= TILE


def count_stretches(job: Job) -> int:
    return stretches.count(job, 4 * job.heads)


def summary(job: Job, reverse: bool) -> Plan:
    inputs = ("log_w", "r", "a", "b", "dout") if reverse else ("log_w", "k", "a", "b", "v")
    return Tiling(job).summary(rwkv7_summary, inputs, advance=-TILE if reverse else TILE)


def forward(job: Job, save: bool) -> Plan:
    outputs = job.like("out", "v"), *(saved_tiles(job, name) for name in SAVED if save)
    return Tiling(job).walk(rwkv7_forward, {"inputs": INPUTS}, {"outputs": outputs})


def backward(job: Job) -> Plan:
    reads, gradients = {"inputs": INPUTS, "residuals": ("dout", *SAVED)}, job.gradients(*INPUTS)
    if not job.K == job.V == TILE:
        return Tiling(job).walk(rwkv7_backward, reads, {"gradients": gradients})
    # Heads that fill their tiles go side by side, as [batch, T, H * 64]: a fourth coordinate causes spills.
    merged = tuple(Buffer(x.name, (job.batch, job.T, job.H * TILE), x.dtype) for x in gradients)
    return [
        *(update(name, lambda _, x: x.reshape(*x.shape[:2], -1)) for name in sum(reads.values(), ())),
        *Tiling(job).walk(rwkv7_backward, reads, {"gradients": merged}),
        *(update(x.name, lambda _, y: y.reshape(gradients[0].shape)) for x in gradients),
    ]
