"""RWKV7's kernels: which to run, with what configuration, on which buffers."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import ShapeDtypeStruct

from jaxlin.kernels import rwkv7 as scans
from jaxlin.kernels.hopper import rwkv7_backward, rwkv7_forward
from jaxlin.kernels.hopper.tiles import SIZE
from jaxlin.kernels.rwkv7_gradients import rwkv7_gradients
from jaxlin.packing import Packing
from jaxlin.triton import transforms
from jaxlin.triton.launch import INTERPRETER, Buffers, launch
from jaxlin.triton.packing import words
from jaxlin.triton.transforms import Arrays


def rwkv7(
    inputs: Arrays, state: jax.Array, packing: Packing | None, implementation: str, compute_capability: int
) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, a, b = inputs
    dtypes = {x.dtype.name for x in (r, k, v, a, b)}
    K, V = state.shape[-2:]
    passes: transforms.Passes
    if (implementation, compute_capability, dtypes, K, V) == ("triton", 90, {"bfloat16"}, SIZE.value, SIZE.value):
        passes = Hopper()
        inputs = r, log_w if log_w.dtype == jnp.bfloat16 else log_w.astype(jnp.float32), k, v, a, b
    else:
        config = portable_config(K, V, "float32" if "float32" in dtypes else "bfloat16")
        passes = Portable(INTERPRETER if implementation == "interpret" else compute_capability, config)
    return transforms.apply(passes, inputs, state, packing)


def _like(*arrays: jax.Array) -> tuple[ShapeDtypeStruct, ...]:
    return tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


class Hopper:
    """One Gluon kernel each way."""

    def forward(
        self, inputs: Arrays, state: jax.Array, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, Arrays]:
        batch, T, H, K = inputs[0].shape
        tiles = ShapeDtypeStruct((batch, T + -T % SIZE.value, H, K), jnp.bfloat16)
        writes = {"state_ptr": state, "outputs": _like(inputs[3]) + (tiles,) * 3 * save}
        written = self._launch(rwkv7_forward.rwkv7_forward, inputs, packing, {}, writes)
        return written["outputs"][0], written["state_ptr"], written["outputs"][1:]

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Arrays, dout: jax.Array, dstate: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        writes = {"dstate_ptr": dstate, "gradients": _like(*inputs)}
        written = self._launch(rwkv7_backward.rwkv7_backward, inputs, packing, {"residuals": (dout, *saved)}, writes)
        return written["gradients"], written["dstate_ptr"]

    def _launch(
        self, kernel: triton.JITFunction, inputs: Arrays, packing: Packing | None, reads: Buffers, writes: Buffers
    ) -> Buffers:
        batch, T, H, _ = inputs[0].shape
        reads = {"inputs": inputs, "packing_ptr": words(packing, SIZE.value), **reads}
        return launch(kernel, 90, batch * H, reads, writes, chunks=triton.cdiv(T, SIZE.value), H=H)


class Blocks(NamedTuple):
    chunk: int
    k: int
    v: int
    warps: int


class Config(NamedTuple):
    operand: str
    scans: Blocks
    gradients: Blocks  # its chunk is the scans' span, a multiple of theirs


def portable_config(K: int, V: int, operand: str) -> Config:
    """Tile sizes, tuned on an H100. They fit in the 99 KB of shared memory that every GPU from sm_80 on has."""
    block = 32 if max(K, V) <= 32 else 64
    k, span = max(block, triton.next_power_of_2(K)), 32 if operand == "bfloat16" else 16
    values = 32 if (k, operand) == (256, "float32") else block
    scans = Blocks(span if k <= 64 else 16, k, values, 8 if k == 256 else 4)
    return Config(operand, scans, Blocks(span, block, block, 4))


@dataclasses.dataclass(frozen=True)
class Portable:
    """A scan forward, a scan backward, then the other gradients for all spans at once."""

    compute_capability: int
    config: Config

    def forward(
        self, inputs: Arrays, state: jax.Array, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, Arrays]:
        v, (batch, H, K, V), chunk = inputs[3], state.shape, self.config.scans.chunk
        spans, chunks = triton.cdiv(v.shape[1], self.config.gradients.chunk), triton.cdiv(v.shape[1], chunk)
        shapes = (batch, H, spans, K, V), (batch, H, chunks, chunk, chunk), v.shape
        saved = tuple(ShapeDtypeStruct(shape, self.config.operand) for shape in shapes) if save else None
        writes = {"state_ptr": state, "out_ptr": _like(v)[0], "saved_ptrs": saved}
        written = self._scan(scans.rwkv7_forward, inputs, packing, {}, writes)
        return written["out_ptr"], written["state_ptr"], written["saved_ptrs"] or ()

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Arrays, dout: jax.Array, dstate: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        states, invs, u = saved
        dr, dlog_w, dk, dv, da, db, dstates, dx = _like(*inputs, states, u)
        writes: Buffers = {"dstate_ptr": dstate, "dv_ptr": dv, "dstates_ptr": dstates, "dx_ptr": dx}
        scanned = self._scan(scans.rwkv7_backward, inputs, packing, {"invs_ptr": invs, "dout_ptr": dout}, writes)

        reads = {"states_ptr": states, "u_ptr": u, "dout_ptr": dout}
        reads |= {name: scanned[name] for name in ("dstates_ptr", "dx_ptr")}
        blocks, (spans, K) = self.config.gradients, states.shape[2:4]
        programs, writes = spans * triton.cdiv(K, blocks.k), {"gradient_ptrs": (dr, dlog_w, dk, da, db)}
        gradients = self._launch(rwkv7_gradients, blocks, programs, inputs, packing, reads, writes)["gradient_ptrs"]
        return (*gradients[:3], scanned["dv_ptr"], *gradients[3:]), scanned["dstate_ptr"]

    def _scan(
        self, kernel: triton.JITFunction, inputs: Arrays, packing: Packing | None, reads: Buffers, writes: Buffers
    ) -> Buffers:
        blocks, span = self.config.scans, self.config.gradients.chunk
        programs = triton.cdiv(inputs[3].shape[-1], blocks.v)
        return self._launch(kernel, blocks, programs, inputs, packing, reads, writes, SPAN=span)

    def _launch(
        self,
        kernel: triton.JITFunction,
        blocks: Blocks,
        programs_a_head: int,
        inputs: Arrays,
        packing: Packing | None,
        reads: Buffers,
        writes: Buffers,
        **sizes: int,
    ) -> Buffers:
        (batch, T, H, K), V = inputs[0].shape, inputs[3].shape[-1]
        reads = {"input_ptrs": inputs, "packing_ptr": words(packing, blocks.chunk), **reads}
        sizes |= {"T": T, "H": H, "K": K, "V": V, "CHUNK": blocks.chunk, "BLOCK_K": blocks.k, "BLOCK_V": blocks.v}
        programs, operand = batch * H * programs_a_head, getattr(tl, self.config.operand)
        return launch(kernel, self.compute_capability, programs, reads, writes, blocks.warps, OPERAND=operand, **sizes)
