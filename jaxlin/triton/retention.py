"""Retention's kernels: one scan gives the output and, on other arguments, each of dq, dk and dv."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
from jax import ShapeDtypeStruct

from jaxlin.kernels.retention import retention_head_gradients, retention_scan
from jaxlin.packing import Packing
from jaxlin.triton import transforms
from jaxlin.triton.launch import like
from jaxlin.triton.portable import Blocks, Launcher, operand_dtype, state_like
from jaxlin.triton.transforms import Arrays, State


def retention(
    inputs: Arrays, state: State, packing: Packing | None, implementation: str, compute_capability: int
) -> tuple[jax.Array, jax.Array]:
    roomy = (implementation, compute_capability) == ("triton", 90)
    return transforms.apply(Portable(compute_capability, operand_dtype(*inputs[:3]), roomy), inputs, state, packing)


def retention_blocks(K: int, operand: str, roomy: bool = False) -> Blocks:
    """Tile sizes for a scan that contracts this width, tuned on an H100. Unless `roomy`, they fit in 99 KB."""
    if operand == "float32":
        return Blocks(32, 64, 64, 4, 2)
    if K <= 64:
        return Blocks(64, 64, 64, 4, 3)
    if K <= 128:
        return Blocks(64, 128, 128, 8, 3) if roomy else Blocks(32, 128, 128, 8, 4)
    return Blocks(32, 256, 128, 8, 3)


class Scan(NamedTuple):
    sequences: Arrays  # in the places of q, k and v
    first: State
    dtype: jnp.dtype  # of the result


@dataclasses.dataclass(frozen=True)
class Portable:
    compute_capability: int
    operand: str
    roomy: bool

    def forward(
        self, inputs: Arrays, state: State, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, tuple[State, ...]]:
        (out,), final = self._run([Scan(inputs[:3], state, inputs[2].dtype)], inputs[3:], packing, last=True)
        assert final is not None
        return out, final, (state,) if save else ()

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: tuple[State, ...], dout: jax.Array, dstate: State
    ) -> tuple[Arrays, State]:
        (q, k, v), parameters, (state,) = inputs[:3], inputs[3:], saved
        tr_state, tr_dstate = jax.tree.map(jnp.matrix_transpose, (state, dstate))
        (dq,), _ = self._run([Scan((dout, v, k), tr_state, q.dtype)], parameters, packing)

        scans, last = [Scan((k, q, dout), dstate, v.dtype), Scan((v, dout, q), tr_dstate, k.dtype)], state is not None
        if like(q) == like(k) == like(v):
            (dv, dk), dinitial = self._run(scans, parameters, packing, reverse=True, last=last)
        else:
            (dv,), dinitial = self._run(scans[:1], parameters, packing, reverse=True, last=last)
            (dk,), _ = self._run(scans[1:], parameters, packing, reverse=True)
        return (dq, dk, dv, *self._head_gradients(inputs, packing, state, dout, dstate)), dinitial

    def _run(
        self, scans: list[Scan], parameters: Arrays, packing: Packing | None, reverse: bool = False, last: bool = False
    ) -> tuple[list[jax.Array], State]:
        """One scan, or two of the same types, in one launch: their results and, if `last`, the first one's state."""
        _, k, v = scans[0].sequences
        blocks = retention_blocks(k.shape[-1], self.operand, self.roomy)
        if packing is not None:  # each load waits for its packing words, which take stages of their own
            blocks = blocks._replace(stages=2 * blocks.stages - 1)
        shares = *v.shape[:-1], triton.cdiv(k.shape[-1], blocks.k), v.shape[-1]
        reads = {
            "twin_ptrs": scans[1].sequences if scans[1:] else None,
            "first_ptrs": None if scans[0].first is None else tuple(scan.first for scan in scans),
        }
        writes = {
            "out_ptrs": tuple(ShapeDtypeStruct(shares, scan.dtype) for scan in scans),
            "last_ptrs": (state_like(k, v),) * len(scans) if last else None,
        }
        launcher = Launcher(self.compute_capability, self.operand, scans[0].sequences + parameters, packing, 2)
        written = launcher.scan(retention_scan, blocks, reads, writes, len(scans), REVERSE=reverse)
        return [x.sum(-2) for x in written["out_ptrs"]], written["last_ptrs"][0] if last else None

    def _head_gradients(
        self, inputs: Arrays, packing: Packing | None, state: State, dout: jax.Array, dstate: State
    ) -> list[jax.Array]:
        """dlog_gamma and dscale. XLA drops this launch when the decay and the scale are constants."""
        (batch, H, K, V), blocks = state_like(*inputs[1:3]).shape, retention_blocks(64, self.operand)
        shares = ShapeDtypeStruct((batch, H, triton.cdiv(K, blocks.k) * triton.cdiv(V, blocks.v)), jnp.float32)
        reads = {"dout_ptr": dout, "initial_ptr": state, "dfinal_ptr": dstate}
        launcher = Launcher(self.compute_capability, self.operand, inputs, packing, 2)
        written = launcher.scan(
            retention_head_gradients, blocks._replace(stages=2), reads, {"gradient_ptrs": (shares, shares)}
        )
        return [x.sum(-1) for x in written["gradient_ptrs"]]
