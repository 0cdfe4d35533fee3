"""Launching the portable kernels of the recurrences, which all take the same sizes."""

import dataclasses
from typing import NamedTuple

import jax
import triton
import triton.language as tl

from jaxlin.packing import Packing
from jaxlin.triton.launch import Buffers, launch
from jaxlin.triton.packing import words
from jaxlin.triton.transforms import Arrays


class Blocks(NamedTuple):
    chunk: int
    k: int
    v: int
    warps: int
    stages: int = 1


class Config(NamedTuple):
    operand: str
    scans: Blocks
    gradients: Blocks  # its chunk is the scans' span, a multiple of theirs


def rwkv_config(K: int, V: int, operand: str) -> Config:
    """Tile sizes, tuned for RWKV7 on an H100. They fit in the 99 KB of shared memory that every supported GPU has."""
    block = 32 if max(K, V) <= 32 else 64
    k, span = max(block, triton.next_power_of_2(K)), 32 if operand == "bfloat16" else 16
    values = 32 if (k, operand) == (256, "float32") else block
    scans = Blocks(span if k <= 64 else 16, k, values, 8 if k == 256 else 4)
    return Config(operand, scans, Blocks(span, block, block, 4))


def operand_dtype(*arrays: jax.Array) -> str:
    """What the matrix products round to. float16 lacks the range for decays and states."""
    return "float32" if any(x.dtype == "float32" for x in arrays) else "bfloat16"


def state_like(k: jax.Array, v: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(k), *k.shape[2:], v.shape[-1]), "float32")


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Starts kernels on `input_ptrs`. The first is [batch, T, H, K], and the one at `value` is [batch, T, H, V]."""

    compute_capability: int
    operand: str
    inputs: Arrays
    packing: Packing | None
    value: int = 3

    def scan(
        self, kernel: triton.JITFunction, blocks: Blocks, reads: Buffers, writes: Buffers, copies: int = 1, **more: int
    ) -> Buffers:
        """`copies` programs for each block of each head's state."""
        K, V = self.inputs[0].shape[-1], self.inputs[self.value].shape[-1]
        programs = copies * triton.cdiv(K, blocks.k) * triton.cdiv(V, blocks.v)
        return self._launch(kernel, blocks, programs, reads, writes, **more)

    def chunks(self, kernel: triton.JITFunction, blocks: Blocks, reads: Buffers, writes: Buffers) -> Buffers:
        """A program for each head, chunk and block of K."""
        _, T, _, K = self.inputs[0].shape
        return self._launch(kernel, blocks, triton.cdiv(T, blocks.chunk) * triton.cdiv(K, blocks.k), reads, writes)

    def _launch(
        self,
        kernel: triton.JITFunction,
        blocks: Blocks,
        programs_a_head: int,
        reads: Buffers,
        writes: Buffers,
        **more: int,
    ) -> Buffers:
        (batch, T, H, K), V = self.inputs[0].shape, self.inputs[self.value].shape[-1]
        reads = {"input_ptrs": self.inputs, "packing_ptr": words(self.packing, blocks.chunk), **reads}
        sizes = {"T": T, "H": H, "K": K, "V": V, "CHUNK": blocks.chunk, "BLOCK_K": blocks.k, "BLOCK_V": blocks.v}
        scalars = {"OPERAND": getattr(tl, self.operand), **sizes, **more}
        programs = batch * H * programs_a_head
        return launch(kernel, self.compute_capability, programs, reads, writes, blocks.warps, blocks.stages, **scalars)
