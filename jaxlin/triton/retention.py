"""Retention's kernels: one scan gives the output and, on other arguments, each of dq, dk and dv."""

import dataclasses

import jax
import jax.numpy as jnp
import triton

from jaxlin.kernels.retention import retention_backward, retention_forward, retention_head_gradients, whole
from jaxlin.packing import Packing
from jaxlin.triton import transforms
from jaxlin.triton.launch import like
from jaxlin.triton.portable import Blocks, Launcher, operand_dtype, state_like
from jaxlin.triton.transforms import Arrays, State


def retention(
    inputs: Arrays, state: State, packing: Packing | None, implementation: str, compute_capability: int
) -> tuple[jax.Array, jax.Array]:
    return transforms.apply(Portable(compute_capability, operand_dtype(*inputs[:3])), inputs, state, packing)


def retention_blocks(width: int, operand: str) -> Blocks:
    """Tile sizes for scans that contract at most this width. They fit in 99 KB of shared memory."""
    k = whole(width)
    warps = 4 if k <= 128 else 8
    if operand == "float32":
        block = 32 if k <= 128 else 16
        return Blocks(16, block, block, warps)
    block = 64 if k <= 256 else 32
    return Blocks(min(64, 8192 // k), block, block, warps, 2 if k <= 128 else 1)


@dataclasses.dataclass(frozen=True)
class Portable:
    compute_capability: int
    operand: str

    def forward(
        self, inputs: Arrays, state: State, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, Arrays]:
        _, k, v, *_ = inputs
        launcher = Launcher(self.compute_capability, self.operand, inputs, packing, 2)
        reads, writes = {"initial_ptr": state}, {"final_ptr": state_like(k, v), "out_ptr": like(v)[0]}
        blocks = retention_blocks(k.shape[-1], self.operand)  # F
        written = launcher.scan(retention_forward, blocks, reads, writes)
        return written["out_ptr"], written["final_ptr"], (state,) if save else ()

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Arrays, dout: jax.Array, dstate: State
    ) -> tuple[Arrays, State]:
        (q, k, v, *_), (state,) = inputs, saved
        (batch, H, K, V), launcher = (
            state_like(k, v).shape,
            Launcher(self.compute_capability, self.operand, inputs, packing, 2),
        )
        blocks = retention_blocks(max(K, V), self.operand)  # B
        reads = {"dout_ptr": dout, "dfinal_ptr": dstate}
        transposed = jax.tree.map(jnp.matrix_transpose, {"tr_initial_ptr": state, "tr_dfinal_ptr": dstate})
        writes = {"gradient_ptrs": like(q, k, v), "dinitial_ptr": None if state is None else like(state)[0]}
        scans = 2 * triton.cdiv(K, blocks.k) + triton.cdiv(V, blocks.v)
        written = launcher.launch(retention_backward, blocks, scans, reads | transposed, writes)

        # XLA drops this launch when the decay and the scale are constants.
        blocks = retention_blocks(K, self.operand)._replace(k=whole(K), stages=1)
        shares = jax.ShapeDtypeStruct((batch, H, triton.cdiv(V, blocks.v)), jnp.float32)
        reads, writes = reads | {"initial_ptr": state}, {"gradient_ptrs": (shares, shares)}
        dlog_gamma, dscale = launcher.scan(retention_head_gradients, blocks, reads, writes)["gradient_ptrs"]
        return (*written["gradient_ptrs"], dlog_gamma.sum(-1), dscale.sum(-1)), written["dinitial_ptr"]
