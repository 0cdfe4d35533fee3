"""RWKV6's kernels: a scan forward, the same scan in reverse, then the other gradients for all spans at once."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
from jax import ShapeDtypeStruct

from jaxlin.kernels.rwkv6 import rwkv6_gradients, rwkv6_scan
from jaxlin.packing import Packing
from jaxlin.triton import transforms
from jaxlin.triton.launch import like
from jaxlin.triton.portable import Config, Launcher, operand_dtype, rwkv_config, state_like
from jaxlin.triton.transforms import Arrays, State


def rwkv6(
    inputs: Arrays, state: State, packing: Packing | None, implementation: str, compute_capability: int
) -> tuple[jax.Array, jax.Array]:
    r, _, k, v, _ = inputs
    config = rwkv_config(k.shape[-1], v.shape[-1], operand_dtype(r, k, v))
    return transforms.apply(Portable(compute_capability, config), inputs, state, packing)


@dataclasses.dataclass(frozen=True)
class Portable:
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
