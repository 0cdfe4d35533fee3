"""RWKV7's kernels: which to run, with what configuration, on which buffers."""

import dataclasses
from typing import Any, NamedTuple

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
from jaxlin.triton.launch import INTERPRETER, launch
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
    ) -> tuple[jax.Array, jax.Array, Arrays | None]:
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
        self,
        kernel: triton.JITFunction,
        inputs: Arrays,
        packing: Packing | None,
        reads: dict[str, Any],
        writes: dict[str, Any],
    ) -> dict[str, Any]:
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
    gradients: Blocks


def portable_config(K: int, V: int, operand: str) -> Config:
    """Tile sizes that fit in the 99 KB of shared memory that every GPU from sm_80 on has."""
    k, v = (max(32, triton.next_power_of_2(width)) for width in (K, V))
    if operand == "float32":
        return Config(operand, Blocks(32 if k <= 64 else 16, k, 32, 4), Blocks(32, 32, 32, 4))
    return Config(operand, Blocks(min(64, 4096 // k), k, min(v, 64), 4), Blocks(64, 32, min(v, 64), 4))


@dataclasses.dataclass(frozen=True)
class Portable:
    """A scan forward, a scan backward, then the other gradients for all chunks at once."""

    compute_capability: int
    config: Config

    def forward(
        self, inputs: Arrays, state: jax.Array, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, Arrays | None]:
        v, (batch, H, K, V), (operand, blocks, gradients) = inputs[3], state.shape, self.config
        spans, chunks = triton.cdiv(v.shape[1], gradients.chunk), triton.cdiv(v.shape[1], blocks.chunk)
        shapes = (batch, H, spans, K, V), (batch, H, chunks, blocks.chunk, blocks.chunk), v.shape
        saved = tuple(ShapeDtypeStruct(shape, operand) for shape in shapes) if save else None
        writes = {"state_ptr": state, "out_ptr": _like(v)[0], "saved_ptrs": saved}
        written = self._launch(scans.rwkv7_forward, blocks, triton.cdiv(V, blocks.v), inputs, packing, {}, writes)
        return written["out_ptr"], written["state_ptr"], written["saved_ptrs"]

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Arrays, dout: jax.Array, dstate: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        states, invs, u = saved
        _, _, chunks, K, V = states.shape
        dr, dlog_w, dk, dv, da, db, dstates, dx = _like(*inputs, states, u)

        blocks, reads = self.config.scans, {"invs_ptr": invs, "dout_ptr": dout}
        writes: dict[str, Any] = {"dstate_ptr": dstate, "dv_ptr": dv, "dstates_ptr": dstates, "dx_ptr": dx}
        scanned = self._launch(scans.rwkv7_backward, blocks, triton.cdiv(V, blocks.v), inputs, packing, reads, writes)

        blocks, reads = self.config.gradients, {"states_ptr": states, "u_ptr": u, "dout_ptr": dout}
        reads |= {name: scanned[name] for name in ("dstates_ptr", "dx_ptr")}
        writes = {"gradient_ptrs": (dr, dlog_w, dk, da, db)}
        written = self._launch(rwkv7_gradients, blocks, chunks * triton.cdiv(K, blocks.k), inputs, packing, reads, writes)
        gradients = written["gradient_ptrs"]
        return (*gradients[:3], scanned["dv_ptr"], *gradients[3:]), scanned["dstate_ptr"]

    def _launch(
        self,
        kernel: triton.JITFunction,
        blocks: Blocks,
        programs_a_head: int,
        inputs: Arrays,
        packing: Packing | None,
        reads: dict[str, Any],
        writes: dict[str, Any],
    ) -> dict[str, Any]:
        (batch, T, H, K), V, chunk = inputs[0].shape, inputs[3].shape[-1], blocks.chunk
        reads = {"input_ptrs": inputs, "packing_ptr": words(packing, chunk), **reads}
        sizes = {"T": T, "H": H, "K": K, "V": V, "CHUNK": chunk, "BLOCK_K": blocks.k, "BLOCK_V": blocks.v}
        if "SPAN" in kernel.arg_names:
            sizes["SPAN"] = self.config.gradients.chunk
        programs, operand = batch * H * programs_a_head, getattr(tl, self.config.operand)
        return launch(kernel, self.compute_capability, programs, reads, writes, blocks.warps, OPERAND=operand, **sizes)
