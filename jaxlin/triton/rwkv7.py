"""RWKV7's kernels: which to run, with what configuration, on which buffers."""

import dataclasses

import jax
import triton
from jax import ShapeDtypeStruct

from jaxlin.kernels import rwkv7 as scans
from jaxlin.kernels.hopper import rwkv7_backward, rwkv7_forward
from jaxlin.kernels.rwkv7_gradients import rwkv7_gradients
from jaxlin.packing import Packing
from jaxlin.triton import hopper, transforms
from jaxlin.triton.launch import Buffers, like
from jaxlin.triton.portable import Config, Launcher, operand_dtype, rwkv_config, state_like
from jaxlin.triton.transforms import Arrays, State


def rwkv7(
    inputs: Arrays, state: State, packing: Packing | None, implementation: str, compute_capability: int
) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, a, b = inputs
    K, V = k.shape[-1], v.shape[-1]
    passes: transforms.Passes
    if K == V == hopper.TILE and hopper.suits(implementation, compute_capability, r, k, v, a, b):
        passes, inputs = Hopper(), (r, hopper.readable(log_w), k, v, a, b)
    else:
        passes = Portable(compute_capability, rwkv_config(K, V, operand_dtype(r, k, v, a, b)))
    return transforms.apply(passes, inputs, state, packing)


class Hopper:
    """One Gluon kernel each way."""

    def forward(
        self, inputs: Arrays, state: State, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, Arrays]:
        writes = {
            "final_ptr": state_like(*inputs[2:4]),
            "outputs": like(inputs[3]) + (hopper.saved_tiles(inputs),) * 3 * save,
        }
        written = hopper.walk(rwkv7_forward.rwkv7_forward, inputs, packing, {"initial_ptr": state}, writes)
        return written["outputs"][0], written["final_ptr"], written["outputs"][1:]

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Arrays, dout: jax.Array, dstate: State
    ) -> tuple[Arrays, jax.Array]:
        reads = {"residuals": (dout, *saved), "dfinal_ptr": dstate}
        writes = {"dinitial_ptr": state_like(*inputs[2:4]), "results": like(*inputs)}
        written = hopper.walk(rwkv7_backward.rwkv7_backward, inputs, packing, reads, writes)
        return written["results"], written["dinitial_ptr"]


@dataclasses.dataclass(frozen=True)
class Portable:
    """A scan forward, a scan backward, then the other gradients for all spans at once."""

    compute_capability: int
    config: Config

    def forward(
        self, inputs: Arrays, state: State, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, Arrays]:
        v, final, chunk = inputs[3], state_like(*inputs[2:4]), self.config.scans.chunk
        batch, H, K, V = final.shape
        spans, chunks = triton.cdiv(v.shape[1], self.config.gradients.chunk), triton.cdiv(v.shape[1], chunk)
        shapes = (batch, H, spans, K, V), (batch, H, chunks, chunk, chunk), v.shape
        saved = tuple(ShapeDtypeStruct(shape, self.config.operand) for shape in shapes) if save else None
        reads, writes = {"initial_ptr": state}, {"final_ptr": final, "out_ptr": like(v)[0], "saved_ptrs": saved}
        launcher = Launcher(self.compute_capability, self.config.operand, inputs, packing)
        written = launcher.scan(scans.rwkv7_forward, self.config.scans, reads, writes, SPAN=self.config.gradients.chunk)
        return written["out_ptr"], written["final_ptr"], written["saved_ptrs"] or ()

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Arrays, dout: jax.Array, dstate: State
    ) -> tuple[Arrays, jax.Array]:
        (states, invs, u), (operand, scan_blocks, blocks) = saved, self.config
        launcher = Launcher(self.compute_capability, operand, inputs, packing)
        dr, dlog_w, dk, dv, da, db, dstates, dx = like(*inputs, states, u)
        reads = {"invs_ptr": invs, "dout_ptr": dout, "dfinal_ptr": dstate}
        writes: Buffers = {"dinitial_ptr": state_like(*inputs[2:4]), "dv_ptr": dv, "dstates_ptr": dstates, "dx_ptr": dx}
        scanned = launcher.scan(scans.rwkv7_backward, scan_blocks, reads, writes, SPAN=blocks.chunk)

        reads = {"states_ptr": states, "u_ptr": u, "dout_ptr": dout}
        reads |= {name: scanned[name] for name in ("dstates_ptr", "dx_ptr")}
        writes = {"gradient_ptrs": (dr, dlog_w, dk, da, db)}
        gradients = launcher.chunks(rwkv7_gradients, blocks, reads, writes)["gradient_ptrs"]
        return (*gradients[:3], scanned["dv_ptr"], *gradients[3:]), scanned["dinitial_ptr"]
