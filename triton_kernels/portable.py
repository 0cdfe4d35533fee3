"""What the plans of the portable recurrence kernels share. All those kernels take the same sizes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import packing
from .plans import Buffer, Job, Launch, Plan


class Blocks(NamedTuple):
    chunk: int
    k: int
    v: int
    warps: int
    stages: int = 1

    def programs(self, job: Job) -> int:
        """How many blocks make a head's state."""
        return triton.cdiv(job.K, self.k) * triton.cdiv(job.V, self.v)


def operand_dtype(job: Job) -> str:
    """What the matrix products round to. float16 lacks the range for decays and states."""
    few_keys = job.recurrence.low_rank and job.K < 16  # then they are far from orthogonal, and Inv magnifies rounding
    return "float32" if few_keys or "float32" in job.operand_dtypes else "bfloat16"


def for_each(job: Job, tokens: int, name: str, size: int, dtype: str | None = None) -> Buffer:
    """Room for `size` elements for each head and each so many tokens, by default in the operands' dtype."""
    return Buffer(name, (job.batch, job.H, triton.cdiv(job.places, tokens) * size), dtype or operand_dtype(job))


def launch(
    job: Job, kernel: Any, blocks: Blocks, grid: tuple[int, ...], reads: dict, writes: dict, **scalars: Any
) -> Plan:
    scalars |= {"T": job.places, "H": job.H, "K": job.K, "V": job.V, "OPERAND": getattr(tl, operand_dtype(job))}
    scalars |= {"CHUNK": blocks.chunk, "BLOCK_K": blocks.k, "BLOCK_V": blocks.v}
    reads = reads | {"packing_ptrs": packing.ARRAYS}
    return [packing.plan(blocks.chunk), Launch(kernel, grid, reads, writes, scalars, blocks.warps, blocks.stages)]
