"""Launching the portable kernels of the recurrences, which all take the same sizes."""

import dataclasses
from typing import NamedTuple

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike

from jaxlin.triton.launch import Buffers, launch
from jaxlin.triton.packing import words
from jaxlin.triton.stretches import Job


class Blocks(NamedTuple):
    chunk: int
    k: int
    v: int
    warps: int
    stages: int = 1

    def programs(self, K: int, V: int) -> int:
        """How many blocks make a head's state."""
        return triton.cdiv(K, self.k) * triton.cdiv(V, self.v)


def operand_dtype(*arrays: jax.Array) -> str:
    """What the matrix products round to. float16 lacks the range for decays and states."""
    return "float32" if any(x.dtype == "float32" for x in arrays) else "bfloat16"


def saved(job: Job, tokens: int, size: int, dtype: str) -> jax.ShapeDtypeStruct:
    """Room for `size` elements for each head and each so many tokens."""
    batch, T, H, _ = job.inputs[0].shape
    return jax.ShapeDtypeStruct((batch, H, triton.cdiv(T, tokens) * size), dtype)


def shares(v: jax.Array, count: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """Room for each block of K's share of a result that is shaped as v."""
    return jax.ShapeDtypeStruct((*v.shape[:-1], count, v.shape[-1]), dtype)


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Starts kernels on a job's sizes and packing."""

    job: Job
    operand: str

    def __call__(
        self,
        kernel: triton.JITFunction,
        blocks: Blocks,
        programs_a_head: int,
        stretches: int,
        reads: Buffers,
        writes: Buffers,
        **more: int,
    ) -> Buffers:
        job, (batch, T, H, K) = self.job, self.job.inputs[0].shape
        reads = {"packing_ptr": words(job.packing, blocks.chunk), **reads}
        sizes = {"T": T, "H": H, "K": K, "V": job.V, "CHUNK": blocks.chunk, "BLOCK_K": blocks.k, "BLOCK_V": blocks.v}
        scalars = {"OPERAND": getattr(tl, self.operand), **sizes, **more}
        grid = batch * H * programs_a_head, stretches
        return launch(kernel, job.compute_capability, grid, reads, writes, blocks.warps, blocks.stages, **scalars)
