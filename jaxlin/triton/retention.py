"""Retention's kernels: one scan gives the output and, on other arguments, each of dq, dk and dv."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
from jax import ShapeDtypeStruct

from jaxlin.kernels.retention import SPAN, retention_head_gradients, retention_scan
from jaxlin.packing import Packing
from jaxlin.triton import transforms
from jaxlin.triton.launch import Buffers, like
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
    dtype: jnp.dtype  # of the result
    first: State = None
    states: jax.Array | None = None  # to replay


@dataclasses.dataclass(frozen=True)
class Portable:
    compute_capability: int
    operand: str
    roomy: bool

    def forward(
        self, inputs: Arrays, state: State, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, tuple[State, ...]]:
        final, replay = state_like(*inputs[1:3]), save and self._together(inputs) == 3
        states = (*final.shape[:2], triton.cdiv(inputs[0].shape[1], SPAN.value), *final.shape[2:])
        writes = {"last_ptr": final, "states_ptr": ShapeDtypeStruct(states, self.operand) if replay else None}
        (out,), written = self._run([Scan(inputs[:3], inputs[2].dtype, state)], inputs[3:], packing, writes, False)
        return out, written["last_ptr"], (state, written["states_ptr"]) if save else ()

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: tuple[State, ...], dout: jax.Array, dstate: State
    ) -> tuple[Arrays, State]:
        (q, k, v), parameters, (state, states) = inputs[:3], inputs[3:], saved
        scans = [
            Scan((k, q, dout), v.dtype, dstate),
            Scan((v, dout, q), k.dtype, None if dstate is None else dstate.mT),
            Scan((dout, v, k), q.dtype, None if state is None else state.mT, states),
        ]
        together = self._together(inputs)
        writes = {"last_ptr": None if state is None else state_like(k, v)}
        results, written = self._run(scans[:together], parameters, packing, writes, True)
        for scan in scans[together:]:
            results += self._run([scan], parameters, packing, {"last_ptr": None}, True)[0]
        return (*results[::-1], *self._head_gradients(inputs, packing, state, dout, dstate)), written["last_ptr"]

    def _together(self, inputs: Arrays) -> int:
        """How many of the scans of dv, dk and dq share a launch. Replaying takes registers that only narrow heads have."""
        if len(set(like(*inputs[:3]))) > 1:
            return 1
        return 3 if inputs[0].shape[-1] <= 64 and self.operand == "bfloat16" else 2

    def _run(
        self, scans: list[Scan], parameters: Arrays, packing: Packing | None, writes: Buffers, reverse: bool
    ) -> tuple[list[jax.Array], Buffers]:
        """Scans of the same types in one launch: their results, and what else it wrote."""
        _, k, v = scans[0].sequences
        blocks = retention_blocks(k.shape[-1], self.operand, self.roomy)
        if packing is not None:  # each load waits for its packing words, which take stages of their own
            blocks = blocks._replace(stages=2 * blocks.stages - 1)
        reads = {
            "input_ptrs": (*zip(*(scan.sequences for scan in scans), strict=True), *parameters),
            "first_ptrs": tuple(scan.first for scan in scans if scan.first is not None) or None,
            "states_ptr": scans[-1].states,
        }
        shares = *v.shape[:-1], triton.cdiv(k.shape[-1], blocks.k), v.shape[-1]
        writes = writes | {"out_ptrs": tuple(ShapeDtypeStruct(shares, scan.dtype) for scan in scans)}
        launcher = Launcher(self.compute_capability, self.operand, scans[0].sequences, packing, 2)
        written = launcher.scan(retention_scan, blocks, reads, writes, len(scans), REVERSE=reverse)
        return [x.sum(-2) for x in written["out_ptrs"]], written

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
