"""RWKV6's kernels: which to run, with what configuration, on which buffers."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
from jax import ShapeDtypeStruct

from jaxlin.kernels.hopper.rwkv6 import rwkv6_backward, rwkv6_forward
from jaxlin.kernels.rwkv6 import rwkv6_gradients, rwkv6_scan
from jaxlin.packing import Packing
from jaxlin.triton import hopper, transforms
from jaxlin.triton.launch import Buffers, like
from jaxlin.triton.portable import Config, Launcher, operand_dtype, rwkv_config, state_like
from jaxlin.triton.transforms import Arrays, State


def rwkv6(
    inputs: Arrays, state: State, packing: Packing | None, implementation: str, compute_capability: int
) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, u = inputs
    passes: transforms.Passes
    if hopper.suits(implementation, compute_capability, r, k, v):
        passes = Hopper(k.shape[-1] // hopper.TILE, v.shape[-1] // hopper.TILE)
        inputs = r, hopper.readable(log_w), k, v, u
    else:
        passes = Portable(compute_capability, rwkv_config(k.shape[-1], v.shape[-1], operand_dtype(r, k, v)))
    return transforms.apply(passes, inputs, state, packing)


def _shares(x: jax.Array, count: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((len(x) * count, *x.shape[1:]), x.dtype)


def _summed(shares: jax.Array, batch: int) -> jax.Array:
    return shares.reshape(batch, -1, *shares.shape[1:]).sum(1)


@dataclasses.dataclass(frozen=True)
class Hopper:
    """One Gluon kernel each way. Each block of K has a share of the results along V, and the other way round."""

    key_blocks: int
    value_blocks: int

    def forward(
        self, inputs: Arrays, state: State, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, Arrays]:
        _, _, k, v, _ = inputs
        outputs = (_shares(v, self.key_blocks),) + (hopper.saved_tiles(inputs),) * 2 * save
        writes = {"outputs": outputs, "final_ptr": state_like(k, v)}
        written = self._walk(rwkv6_forward, inputs, packing, {"initial_ptr": state}, writes)
        return _summed(written["outputs"][0], len(v)), written["final_ptr"], written["outputs"][1:]

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Arrays, dout: jax.Array, dstate: State
    ) -> tuple[Arrays, jax.Array]:
        r, log_w, k, v, u = inputs
        writes = {
            "shares": (*(_shares(x, self.value_blocks) for x in (r, log_w, k)), _shares(v, self.key_blocks)),
            "du_ptr": ShapeDtypeStruct((u.size // hopper.TILE, self.value_blocks, hopper.TILE), u.dtype),
            "dinitial_ptr": state_like(k, v),
        }
        reads = {"residuals": (dout, *saved), "dfinal_ptr": dstate}
        written = self._walk(rwkv6_backward, inputs, packing, reads, writes)
        du = written["du_ptr"].sum(1).reshape(u.shape)
        return (*(_summed(x, len(v)) for x in written["shares"]), du), written["dinitial_ptr"]

    def _walk(
        self, kernel: triton.JITFunction, inputs: Arrays, packing: Packing | None, reads: Buffers, writes: Buffers
    ) -> Buffers:
        reads = reads | {"u_ptr": inputs[4]}
        return hopper.walk(kernel, inputs[:4], packing, reads, writes, KEYS=self.key_blocks, VALUES=self.value_blocks)


@dataclasses.dataclass(frozen=True)
class Portable:
    """A scan forward, the same scan in reverse, then the other gradients for all spans at once."""

    compute_capability: int
    config: Config

    def forward(
        self, inputs: Arrays, state: State, packing: Packing | None, *, save: bool, reverse: bool = False
    ) -> tuple[jax.Array, jax.Array, Arrays]:
        v, last, (operand, blocks, gradients) = inputs[3], state_like(*inputs[2:4]), self.config
        batch, H, K, V = last.shape
        states = ShapeDtypeStruct((batch, H, triton.cdiv(v.shape[1], gradients.chunk), K, V), operand)
        writes = {"last_ptr": last, "out_ptr": like(v)[0], "states_ptr": states if save else None}
        launcher = Launcher(self.compute_capability, operand, inputs, packing)
        written = launcher.scan(rwkv6_scan, blocks, {"first_ptr": state}, writes, SPAN=gradients.chunk, REVERSE=reverse)
        return written["out_ptr"], written["last_ptr"], (written["states_ptr"],) if save else ()

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Arrays, dout: jax.Array, dstate: State
    ) -> tuple[Arrays, jax.Array]:
        r, log_w, k, _, u = inputs
        dv, dstate, dstates = self.forward((r, log_w, k, dout, u), dstate, packing, save=True, reverse=True)
        reads = {"dout_ptr": dout, "saved_ptrs": saved + dstates}
        writes = {"gradient_ptrs": (*like(r, log_w, k), ShapeDtypeStruct(saved[0].shape[:-1], jnp.float32))}
        launcher = Launcher(self.compute_capability, self.config.operand, inputs, packing)
        dr, dlog_w, dk, du = launcher.chunks(rwkv6_gradients, self.config.gradients, reads, writes)["gradient_ptrs"]
        return (dr, dlog_w, dk, dv, du.sum(2)), dstate
