"""Decoding: one launch for a few tokens, with the state updated in place."""

import jax
import jax.numpy as jnp
import triton

from jaxlin.kernels import step as kernel
from jaxlin.packing import Packing
from jaxlin.triton.launch import launch, like
from jaxlin.triton.transforms import State

MOST_TOKENS = 8
BLOCK = 4096  # elements of the state a program
_OPTIONAL = dict.fromkeys(("log_w", "a", "b", "u", "constants"))


def step(
    inputs: dict[str, jax.Array], state: State, packing: Packing | None, compute_capability: int
) -> tuple[jax.Array, jax.Array]:
    (batch, T, H, K), V = inputs["k"].shape, inputs["v"].shape[-1]
    reads = {f"{name}_ptr": x for name, x in (_OPTIONAL | inputs).items()}
    reads["packing_ptr"] = None if packing is None else jnp.int32(packing.mask) + jnp.int32(packing.resets)
    state = jnp.zeros((batch, H, K, V), jnp.float32) if state is None else state
    block_k = triton.next_power_of_2(K)
    block_v = min(triton.next_power_of_2(V), BLOCK // block_k)
    sizes = {"T": T, "H": H, "K": K, "V": V, "BLOCK_K": block_k, "BLOCK_V": block_v}
    grid, writes = (batch * H * triton.cdiv(V, block_v),), {"state_ptr": state, "out_ptr": like(inputs["v"])[0]}
    written = launch(kernel.step, compute_capability, grid, reads, writes, **sizes)
    return written["out_ptr"], written["state_ptr"]
