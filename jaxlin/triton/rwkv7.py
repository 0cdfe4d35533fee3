"""RWKV7's kernels: which to run, with what configuration, on which buffers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jaxlin.device import Target
from jaxlin.kernels.hopper.rwkv7_backward import rwkv7_backward
from jaxlin.kernels.hopper.rwkv7_forward import rwkv7_forward
from jaxlin.kernels.hopper.rwkv7_summary import rwkv7_summary
from jaxlin.kernels.hopper.rwkv7_wide_backward import rwkv7_wide_backward
from jaxlin.kernels.hopper.rwkv7_wide_forward import rwkv7_wide_forward
from jaxlin.packing import Packing
from jaxlin.triton import hopper, rwkv, stretches
from jaxlin.triton.launch import like
from jaxlin.triton.portable import operand_dtype
from jaxlin.triton.stretches import Job
from jaxlin.triton.transforms import Arrays, State

# In few channels a chunk's keys are far from orthogonal, and its inverse magnifies rounding. So many need the portable
# kernels' shorter chunks, and fewer need float32.
FEW_KEYS = 16


def rwkv7(inputs: Arrays, state: State, packing: Packing | None, target: Target) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, a, b = inputs
    K, V = k.shape[-1], v.shape[-1]
    kernels: stretches.Recurrence
    if K > FEW_KEYS and max(K, V) <= 2 * hopper.TILE and hopper.suits(target, r, k, v, a, b):
        kernels = Hopper() if max(K, V) <= hopper.TILE else HopperWide()
    else:
        kernels = rwkv.Portable("float32" if K < FEW_KEYS else operand_dtype(r, k, v, a, b), rwkv.RWKV7)
    return stretches.apply(kernels, {"r": r, "log_w": log_w, "k": k, "v": v, "a": a, "b": b}, state, packing, target)


class Hopper:
    """One Gluon kernel each way."""

    def count_stretches(self, job: Job) -> int:
        return stretches.count(4 * job.heads, job.T)

    def summarise(self, job: Job, dout: jax.Array | None, saved: Any) -> tuple[jax.Array, jax.Array]:
        r, log_w, k, v, a, b = job.inputs
        inputs, direction = ((log_w, k, a, b, v), 1) if dout is None else ((log_w, r, a, b, dout), -1)
        return hopper.Launcher(job).summarise(rwkv7_summary, inputs, False, advance=direction * hopper.TILE)

    def forward(self, job: Job, states: State, save: bool) -> tuple[jax.Array, jax.Array, Arrays]:
        launcher = hopper.Launcher(job)
        writes = {"outputs": like(job.inputs[3]) + (launcher.saved(1),) * 3 * save}
        written, states = launcher.walk(rwkv7_forward, states, {"inputs": job.inputs}, writes)
        return written["outputs"][0], states, written["outputs"][1:]

    def backward(self, job: Job, saved: Arrays, dout: jax.Array, dstates: State) -> tuple[Arrays, jax.Array]:
        reads = {"inputs": job.inputs, "residuals": (dout, *saved)}
        if job.K == job.V == hopper.TILE:
            reads = jax.tree.map(lambda x: jax.lax.collapse(x, 2), reads)
        written, dstates = hopper.Launcher(job).walk(
            rwkv7_backward, dstates, reads, {"results": like(*reads["inputs"])}
        )
        return tuple(y.reshape(x.shape) for x, y in zip(job.inputs, written["results"], strict=True)), dstates


class HopperWide:
    """One Gluon kernel each way, which also summarises. An array cut to one token reads as zeros and drops results."""

    def count_stretches(self, job: Job) -> int:
        return stretches.count(8 * job.heads, job.T)  # as many warps as its shared memory keeps out

    def summarise(self, job: Job, dout: jax.Array | None, saved: Any) -> tuple[jax.Array, jax.Array]:
        r, log_w, k, v, a, b = job.inputs

        def walk(job: Job, values: jax.Array, first: jax.Array) -> jax.Array:
            if dout is None:
                return self._forward(job._replace(inputs=(r, log_w, k, values, a, b)), first, 0)[1]
            return self._backward(job, saved, values, first, False)[1]

        return stretches.walked(walk, job, jnp.zeros_like(v[:, :1]), v if dout is None else dout)

    def forward(self, job: Job, states: State, save: bool) -> tuple[jax.Array, jax.Array, Arrays]:
        (out, *saved), states = self._forward(job, states, 4 if save else 1)
        return out, states, tuple(saved) if save else ()

    def backward(self, job: Job, saved: Arrays, dout: jax.Array, dstates: State) -> tuple[Arrays, jax.Array]:
        return self._backward(job, saved, dout, dstates, True)

    def _forward(self, job: Job, states: State, wanted: int) -> tuple[Arrays, jax.Array]:
        """Of the output and each chunk's S, Inv and U, the first so many are wanted."""
        launcher = hopper.WideLauncher(job)
        outputs = (*like(job.inputs[3]), *map(launcher.saved, (4, 1, 2)))
        writes = {"outputs": outputs[:wanted] + _one_token(outputs[wanted:])}
        written, states = launcher.walk(rwkv7_wide_forward, states, {"inputs": job.inputs}, writes)
        return written["outputs"], states

    def _backward(
        self, job: Job, saved: Arrays, dout: jax.Array, dstates: State, wanted: bool
    ) -> tuple[Arrays, jax.Array]:
        reads = {"inputs": job.inputs, "residuals": (dout, *saved)}
        writes = {"results": like(*job.inputs) if wanted else _one_token(job.inputs)}
        launcher = hopper.WideLauncher(job)
        written, dstates = launcher.walk(rwkv7_wide_backward, dstates, reads, writes, blocks=2 * wanted)
        return written["results"], dstates


def _one_token(arrays: tuple[Any, ...]) -> tuple[ShapeDtypeStruct, ...]:
    return tuple(ShapeDtypeStruct((x.shape[0], 1, *x.shape[2:]), x.dtype) for x in arrays)
