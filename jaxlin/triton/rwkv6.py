"""RWKV6's kernels: which to run, with what configuration, on which buffers."""

import dataclasses
from typing import Any

import jax
import triton
from jax import ShapeDtypeStruct

from jaxlin.device import Target
from jaxlin.kernels.hopper.rwkv6 import rwkv6_backward, rwkv6_forward, rwkv6_summary
from jaxlin.kernels.rwkv6 import rwkv6_gradients, rwkv6_scan
from jaxlin.packing import Packing
from jaxlin.triton import hopper, portable, stretches
from jaxlin.triton.launch import Buffers, like
from jaxlin.triton.portable import Config, Launcher, operand_dtype, rwkv_config
from jaxlin.triton.stretches import Job
from jaxlin.triton.transforms import Arrays, State


def rwkv6(inputs: Arrays, state: State, packing: Packing | None, target: Target) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, u = inputs
    kernels: stretches.Recurrence
    if hopper.suits(target, r, k, v):
        kernels, log_w = Hopper(k.shape[-1] // hopper.TILE, v.shape[-1] // hopper.TILE), hopper.readable(log_w)
    else:
        kernels = Portable(rwkv_config(k.shape[-1], v.shape[-1], operand_dtype(r, k, v)))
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

    def warpgroups(self, K: int, V: int) -> int:
        return self.key_blocks * self.value_blocks

    def summarise(self, job: Job, dout: jax.Array | None, saved: Any) -> tuple[jax.Array, jax.Array]:
        r, log_w, k, v, _ = job.inputs
        reads = {"inputs": (log_w, k, v) if dout is None else (log_w, r, dout)}
        writes = {"maps_ptr": job.states(1), "added_ptr": job.states()}
        written = self._walk(rwkv6_summary, job, reads, writes, REVERSE=dout is not None)
        return written["maps_ptr"], written["added_ptr"]

    def forward(self, job: Job, states: State, save: bool) -> tuple[jax.Array, jax.Array, Arrays]:
        _, _, _, v, u = job.inputs
        reads = {"inputs": job.inputs[:4], "u_ptr": u, "initial_ptr": states}
        outputs = (_shares(v, self.key_blocks),) + (hopper.saved_tiles(job),) * 2 * save
        written = self._walk(rwkv6_forward, job, reads, {"outputs": outputs, "final_ptr": job.states()})
        return _summed(written["outputs"][0], len(v)), written["final_ptr"], written["outputs"][1:]

    def backward(self, job: Job, saved: Arrays, dout: jax.Array, dstates: State) -> tuple[Arrays, jax.Array]:
        r, log_w, k, v, u = job.inputs
        reads = {"inputs": job.inputs[:4], "residuals": (dout, *saved), "u_ptr": u, "dfinal_ptr": dstates}
        writes = {
            "shares": (*(_shares(x, self.value_blocks) for x in (r, log_w, k)), _shares(v, self.key_blocks)),
            "du_ptr": ShapeDtypeStruct(
                (u.size // hopper.TILE, self.value_blocks * job.stretches, hopper.TILE), u.dtype
            ),
            "dinitial_ptr": job.states(),
        }
        written = self._walk(rwkv6_backward, job, reads, writes)
        du = written["du_ptr"].sum(1).reshape(u.shape)
        return (*(_summed(x, len(v)) for x in written["shares"]), du), written["dinitial_ptr"]

    def _walk(self, kernel: triton.JITFunction, job: Job, reads: Buffers, writes: Buffers, **more: int) -> Buffers:
        return hopper.walk(kernel, job, reads, writes, KEYS=self.key_blocks, VALUES=self.value_blocks, **more)


@dataclasses.dataclass(frozen=True)
class Portable:
    """A scan forward, the same scan in reverse, then the other gradients for all spans at once."""

    config: Config

    def warpgroups(self, K: int, V: int) -> int:
        return self.config.scans.warpgroups(K, V)

    def summarise(self, job: Job, dout: jax.Array | None, saved: Any) -> tuple[jax.Array, jax.Array]:
        written = self._scan(job, dout, None, maps_ptr=job.states(1))
        return written["maps_ptr"], written["last_ptr"]

    def forward(self, job: Job, states: State, save: bool) -> tuple[jax.Array, jax.Array, Arrays]:
        _, _, k, v, _ = job.inputs
        saved = portable.saved(job, self.config.gradients.chunk, k.shape[-1] * job.V, self.config.operand)
        written = self._scan(job, None, states, out_ptr=like(v)[0], states_ptr=saved if save else None)
        return written["out_ptr"], written["last_ptr"], (written["states_ptr"],) if save else ()

    def backward(self, job: Job, saved: Arrays, dout: jax.Array, dstates: State) -> tuple[Arrays, jax.Array]:
        (r, log_w, k, v, u), (operand, _, blocks) = job.inputs, self.config
        scanned = self._scan(job, dout, dstates, out_ptr=like(v)[0], states_ptr=like(*saved)[0])
        reads = {"dout_ptr": dout, "saved_ptrs": (*saved, scanned["states_ptr"])}
        writes = {"gradient_ptrs": (*like(r, log_w, k), portable.saved(job, blocks.chunk, k.shape[-1], "float32"))}
        dr, dlog_w, dk, du = Launcher(job, operand).chunks(rwkv6_gradients, blocks, reads, writes)["gradient_ptrs"]
        du = du.reshape(*u.shape[:2], -1, u.shape[2]).sum(2)
        return (dr, dlog_w, dk, scanned["out_ptr"], du), scanned["last_ptr"]

    def _scan(self, job: Job, dout: jax.Array | None, first: State, **wanted: Any) -> Buffers:
        """Forward, or in reverse on `dout`."""
        (r, log_w, k, v, u), (operand, blocks, spans) = job.inputs, self.config
        reads = {"input_ptrs": (r, log_w, k, v if dout is None else dout, u), "first_ptr": first}
        writes = {"last_ptr": job.states(), "maps_ptr": None, "out_ptr": None, "states_ptr": None} | wanted
        launcher = Launcher(job, operand)
        return launcher.scan(rwkv6_scan, blocks, reads, writes, SPAN=spans.chunk, REVERSE=dout is not None)
