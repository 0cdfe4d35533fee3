"""The token shift's kernels: one launch each way."""

import dataclasses

import jax
import jax.numpy as jnp
import triton

from jaxlin.device import Target
from jaxlin.kernels.token_shift import MASKED, RESET, token_shift_backward, token_shift_forward
from jaxlin.packing import Packing, unmasked_before
from jaxlin.triton import transforms
from jaxlin.triton.launch import Buffers, launch, like
from jaxlin.triton.transforms import Arrays, State

# Tokens a program. The backward kernel writes a share of the gradient of mix for each stretch, so it takes longer ones.
FORWARD_STRETCH, BACKWARD_STRETCH = 2, 64
BLOCK = 512  # channels a program


def token_shift_mix(inputs: Arrays, state: State, packing: Packing | None, target: Target) -> tuple[Arrays, jax.Array]:
    return transforms.apply(Portable(target.compute_capability), inputs, state, packing, target, -1, -1)


def _links(packing: Packing | None) -> jax.Array | None:
    """int32 [batch, T + 1, 2], as kernels/token_shift.py defines it."""
    if packing is None:
        return None
    resets, masked = (jnp.pad(x, ((0, 0), (0, 1))) for x in (packing.resets, ~packing.mask))
    before = jnp.where(masked, MASKED.value, jnp.where(resets, RESET.value, unmasked_before(packing.mask)))
    ahead = packing.mask.shape[-1] - 1 - unmasked_before(packing.mask[:, ::-1])[:, ::-1]
    return jnp.stack([before, ahead], -1)


def _token_like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(x), x.shape[-1]), jnp.float32)


@dataclasses.dataclass(frozen=True)
class Portable:
    compute_capability: int

    def forward(
        self, inputs: Arrays, state: State, packing: Packing | None, *, save: bool
    ) -> tuple[Arrays, jax.Array, tuple[State, ...]]:
        writes = {"mixed_ptrs": like(inputs[0]) * inputs[1].shape[1], "last_ptr": _token_like(inputs[0])}
        written = self._launch(token_shift_forward, FORWARD_STRETCH, inputs, packing, {"state_ptr": state}, writes)
        return written["mixed_ptrs"], written["last_ptr"], (state,) if save else ()

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: tuple[State, ...], dout: Arrays, dstate: State
    ) -> tuple[Arrays, jax.Array]:
        (dx, _, *ddelta), (batch, M, C) = like(*inputs), inputs[1].shape
        shares = jax.ShapeDtypeStruct((batch, triton.cdiv(dx.shape[1], BACKWARD_STRETCH), M, C), jnp.float32)
        reads = {"state_ptr": saved[0], "dmixed_ptrs": dout, "dlast_ptr": dstate}
        writes = {
            "dx_ptr": dx,
            "dmix_ptr": shares,
            "ddelta_ptr": next(iter(ddelta), None),
            "dstate_ptr": _token_like(inputs[0]),
        }
        written = self._launch(token_shift_backward, BACKWARD_STRETCH, inputs, packing, reads, writes)
        gradients = written["dx_ptr"], written["dmix_ptr"].sum(1), written["ddelta_ptr"]
        return gradients[: len(inputs)], written["dstate_ptr"]

    def _launch(
        self,
        kernel: triton.JITFunction,
        stretch: int,
        inputs: Arrays,
        packing: Packing | None,
        reads: Buffers,
        writes: Buffers,
    ) -> Buffers:
        (x, mix, *delta), (batch, T, _, C) = inputs, inputs[0].shape
        reads = {
            "x_ptr": x,
            "mix_ptr": mix,
            "delta_ptr": next(iter(delta), None),
            "links_ptr": _links(packing),
            **reads,
        }
        block = min(BLOCK, triton.next_power_of_2(C))
        programs = batch * triton.cdiv(T, stretch) * triton.cdiv(C, block)
        if programs >= 2**31:
            raise ValueError(
                f"token_shift_mix: the kernels need rows * ceil(T / {stretch}) * ceil(C / {block}) < {2**31} on a "
                f"device, got {programs}. The rows include those of vmap. Split them over several calls."
            )
        return launch(
            kernel, self.compute_capability, (programs,), reads, writes, T=T, C=C, STRETCH=stretch, BLOCK=block
        )
