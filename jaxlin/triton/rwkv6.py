"""RWKV6's kernels: which to run, with what configuration, on which buffers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
from jax import ShapeDtypeStruct

from jaxlin.device import Target
from jaxlin.kernels.hopper.rwkv6 import rwkv6_backward, rwkv6_forward, rwkv6_summary
from jaxlin.packing import Packing
from jaxlin.triton import hopper, rwkv, stretches
from jaxlin.triton.launch import Buffers
from jaxlin.triton.portable import operand_dtype
from jaxlin.triton.stretches import Job
from jaxlin.triton.transforms import Arrays, State


def rwkv6(inputs: Arrays, state: State, packing: Packing | None, target: Target) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, u = inputs
    kernels: stretches.Recurrence
    if hopper.suits(target, r, k, v):
        kernels = Hopper(triton.cdiv(k.shape[-1], hopper.TILE), triton.cdiv(v.shape[-1], hopper.TILE))
    else:
        kernels = rwkv.Portable(operand_dtype(r, k, v), rwkv.RWKV6)
    return stretches.apply(kernels, {"r": r, "log_w": log_w, "k": k, "v": v, "u": u}, state, packing, target)


def _shares(x: jax.Array, count: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((len(x) * count, *x.shape[1:]), x.dtype)


def _summed(shares: jax.Array, batch: int) -> jax.Array:
    return shares.reshape(batch, -1, *shares.shape[1:]).sum(1)


@dataclasses.dataclass(frozen=True)
class Hopper:
    """One Gluon kernel each way. Each block of K has a share of the results along V, and the other way round."""

    key_blocks: int
    value_blocks: int

    def count_stretches(self, job: Job) -> int:
        return stretches.count(4 * self._launcher(job).programs, job.T)

    def summarise(self, job: Job, dout: jax.Array | None, saved: Any) -> tuple[jax.Array, jax.Array]:
        r, log_w, k, v, _ = job.inputs
        inputs, launcher = (log_w, k, v) if dout is None else (log_w, r, dout), self._launcher(job)
        return launcher.summarise(rwkv6_summary, inputs, True, REVERSE=dout is not None, **self._sizes())

    def forward(self, job: Job, states: State, save: bool) -> tuple[jax.Array, jax.Array, Arrays]:
        v, launcher = job.inputs[3], self._launcher(job)
        outputs = (_shares(v, self.key_blocks),) + (launcher.saved(self.key_blocks * self.value_blocks),) * 2 * save
        written, states = launcher.walk(rwkv6_forward, states, self._reads(job), {"outputs": outputs}, **self._sizes())
        return _summed(written["outputs"][0], len(v)), states, written["outputs"][1:]

    def backward(self, job: Job, saved: Arrays, dout: jax.Array, dstates: State) -> tuple[Arrays, jax.Array]:
        (r, log_w, k, v, u), launcher = job.inputs, self._launcher(job)
        du = ShapeDtypeStruct((*u.shape[:2], self.key_blocks, self.value_blocks * job.stretches, hopper.TILE), u.dtype)
        writes = {
            "shares": (*(_shares(x, self.value_blocks) for x in (r, log_w, k)), _shares(v, self.key_blocks)),
            "du_ptr": du if launcher.legs == 1 else jnp.zeros(du.shape, du.dtype),
        }
        reads = self._reads(job) | {"residuals": (dout, *saved)}
        written, dstates = launcher.walk(rwkv6_backward, dstates, reads, writes, **self._sizes())
        summed = jax.lax.collapse(written["du_ptr"].sum(3), 2)[..., : u.shape[-1]]
        return (*(_summed(x, len(v)) for x in written["shares"]), summed), dstates

    def _launcher(self, job: Job) -> hopper.Launcher:
        return hopper.Launcher(job, self.key_blocks, self.value_blocks)

    def _reads(self, job: Job) -> Buffers:
        return {"inputs": job.inputs[:4], "u_ptr": hopper.padded(job.inputs[4], self.key_blocks * hopper.TILE)}

    def _sizes(self) -> dict[str, int]:
        return {"KEYS": self.key_blocks, "VALUES": self.value_blocks}
