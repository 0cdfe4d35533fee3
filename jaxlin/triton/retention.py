"""Retention's kernels: one scan gives the output and, on other arguments, each of dq, dk and dv."""

import dataclasses

import jax
import jax.numpy as jnp
import triton

from jaxlin.kernels.retention import retention_head_gradients, retention_scan
from jaxlin.packing import Packing
from jaxlin.triton import transforms
from jaxlin.triton.launch import like
from jaxlin.triton.portable import Blocks, Launcher, operand_dtype
from jaxlin.triton.transforms import Arrays


def retention(
    inputs: Arrays, state: jax.Array, packing: Packing | None, implementation: str, compute_capability: int
) -> tuple[jax.Array, jax.Array]:
    return transforms.apply(Portable(compute_capability, operand_dtype(*inputs[:3])), inputs, state, packing)


def retention_blocks(K: int, operand: str) -> Blocks:
    """Tile sizes for a scan that contracts this width. They fit in 99 KB of shared memory."""
    k = max(64, triton.next_power_of_2(K))
    warps = 4 if k <= 128 else 8
    if operand == "float32":
        return Blocks(16, k, 32 if k <= 128 else 16, warps)
    return Blocks(min(64, 8192 // k), k, 64 if k <= 256 else 32, warps, 2 if k <= 128 else 1)


@dataclasses.dataclass(frozen=True)
class Portable:
    compute_capability: int
    operand: str

    def forward(
        self, inputs: Arrays, state: jax.Array, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, Arrays]:
        return *self._scan(inputs, state, packing, inputs[2], reverse=False), (state,) if save else ()

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Arrays, dout: jax.Array, dstate: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        (q, k, v, *parameters), (state,) = inputs, saved
        dq, _ = self._scan((dout, v, k, *parameters), state.mT, packing, q, reverse=False)
        dk, _ = self._scan((v, dout, q, *parameters), dstate.mT, packing, k, reverse=True)
        dv, dinitial = self._scan((k, q, dout, *parameters), dstate, packing, v, reverse=True)

        # XLA drops this launch when the decay and the scale are constants.
        (batch, H, K, V), launcher = state.shape, Launcher(self.compute_capability, self.operand, inputs, packing, 2)
        blocks = retention_blocks(K, self.operand)._replace(stages=1)
        shares = jax.ShapeDtypeStruct((batch, H, triton.cdiv(V, blocks.v)), jnp.float32)
        reads, writes = {"dout_ptr": dout, "state_ptrs": (state, dstate)}, {"gradient_ptrs": (shares, shares)}
        dlog_gamma, dscale = launcher.scan(retention_head_gradients, blocks, reads, writes)["gradient_ptrs"]
        return (dq, dk, dv, dlog_gamma.sum(-1), dscale.sum(-1)), dinitial

    def _scan(
        self, inputs: Arrays, state: jax.Array, packing: Packing | None, result: jax.Array, *, reverse: bool
    ) -> tuple[jax.Array, jax.Array]:
        launcher = Launcher(self.compute_capability, self.operand, inputs, packing, 2)
        blocks, writes = (
            retention_blocks(state.shape[-2], self.operand),
            {"state_ptr": state, "out_ptr": like(result)[0]},
        )
        written = launcher.scan(retention_scan, blocks, {}, writes, REVERSE=reverse)
        return written["out_ptr"], written["state_ptr"]
