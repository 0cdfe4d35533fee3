"""The portable kernels that RWKV6 and RWKV7 share: their configuration and their buffers."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
from jax import ShapeDtypeStruct

from jaxlin.kernels.decay import levels
from jaxlin.kernels.rwkv_gradients import rwkv_gradients
from jaxlin.kernels.rwkv_scan import rwkv_scan
from jaxlin.kernels.rwkv_scores import rwkv_scores
from jaxlin.kernels.stacks import ROWS
from jaxlin.triton import portable, stretches
from jaxlin.triton.launch import Buffers, like
from jaxlin.triton.portable import Blocks, Launcher
from jaxlin.triton.stretches import Job
from jaxlin.triton.transforms import Arrays, State

RWKV6, RWKV7 = 1, 2  # the heights of their stacks: see kernels/stacks.py


class Config(NamedTuple):
    scores: Blocks
    scan: Blocks
    gradients: Blocks
    fused: bool  # whether the scan forms the scores itself, which spares inference their memory
    decayed: bool  # whether the queries and keys are decayed once, in memory, for the scan's many blocks of V


def rwkv_config(K: int, V: int, operand: str, height: int, sm_90: bool = False) -> Config:
    """Tile sizes, tuned on an H100. They fit in the 99 KB that every supported GPU has."""
    chunk, k, light = ROWS.value // height, 32 if max(K, V) <= 32 else 64, operand == "bfloat16"
    scan, decayed = Blocks(chunk, k, 64, 4, 2), V > 128
    if decayed and K > 64:
        scan = Blocks(chunk, k, 64, 4, 3 if light else 2)
    elif height == RWKV6 and not light:
        scan = Blocks(chunk, k, 64, 4) if max(K, V) <= 64 else Blocks(chunk, 32, 64, 4, 2)
    gradients = Blocks(chunk, k if light and (sm_90 or height == RWKV7) else 32, k, 4, 2)
    return Config(Blocks(chunk, k, 64, 4), scan, gradients, light and max(K, V) <= 64, decayed)


def level_masks(height: int) -> jax.Array:
    """The masks of kernels/levels.py. RWKV7's r, unlike the other queries, takes its own token's decay too."""
    chunk, shape = ROWS.value // height, (levels(ROWS.value // height) + 2, ROWS.value, 2 * ROWS.value)
    level, row, column = jnp.indices(shape, jnp.int32)  # not a constant, which a partitioned call could not hold
    i, t, half = row % chunk, column % chunk, jnp.minimum(1 << level, chunk)
    query, own = (i & half > 0) | (level == levels(chunk)), (height == RWKV7) & (row < chunk)
    spans = (i ^ t < half) & jnp.where(query, t < i + own, t > i)
    return jnp.where(column < ROWS.value, spans, (i ^ t) // half == 1).astype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Portable:
    """The scores, a scan forward, the same scan in reverse, then the other gradients for all chunks at once."""

    operand: str
    height: int

    def count_stretches(self, job: Job) -> int:
        blocks = self._config(job).scan
        return stretches.count(job.heads * triton.cdiv(job.V, blocks.v) * blocks.warps, job.T)

    def summarise(self, job: Job, dout: jax.Array | None, saved: Any) -> tuple[jax.Array, jax.Array]:
        k, v, reverse = job.inputs[2], job.inputs[3] if dout is None else dout, dout is not None
        if self.height == RWKV6:
            written = self._scan(job, v, None, {}, reverse, maps_ptr=job.states(1))
            return written["maps_ptr"], written["last_ptr"]
        ahead = saved[0] if reverse else self._ahead(job)

        def walk(job: Job, values: jax.Array, first: jax.Array) -> jax.Array:
            return self._scan(job, values, first, ahead, reverse)["last_ptr"]

        return stretches.walked(walk, job, jnp.zeros(k.shape, v.dtype), v)

    def forward(self, job: Job, states: State, save: bool) -> tuple[jax.Array, jax.Array, Any]:
        v, ahead = job.inputs[3], {} if self._config(job).fused else self._ahead(job)
        wanted = self._room(job) | {"score_ptrs": None if ahead else self._room_for_scores(job)} if save else {}
        written = self._scan(job, v, states, ahead, False, out_ptr=like(v)[0], **wanted)
        saved = ahead or {"known_score_ptrs": written["score_ptrs"]}, written["states_ptr"], written["solved_ptr"]
        return written["out_ptr"], written["last_ptr"], saved if save else ()

    def backward(self, job: Job, saved: Any, dout: jax.Array, dstates: State) -> tuple[Arrays, jax.Array]:
        (ahead, states, U), (batch, T, H, K), v = saved, job.inputs[0].shape, job.inputs[3]
        scanned = self._scan(job, dout, dstates, ahead, True, out_ptr=like(v)[0], **self._room(job))
        reads, blocks = self._reads(job), self._config(job).gradients
        reads |= {
            "value_ptrs": (v, U)[: self.height],
            "dout_ptrs": (dout, scanned["solved_ptr"])[: self.height],
            "state_ptrs": (states, scanned["states_ptr"]),
        }
        writes = {
            "dquery_ptrs": like(*reads["query_ptrs"]),
            "dkey_ptrs": like(*reads["key_ptrs"]),
            "dlog_w_ptr": like(reads["log_w_ptr"])[0],
            "du_ptr": portable.saved(job, blocks.chunk, K, "float32") if self.height == RWKV6 else None,
        }
        programs = triton.cdiv(T, blocks.chunk) * triton.cdiv(K, blocks.k)
        written = Launcher(job, self.operand)(rwkv_gradients, blocks, programs, 1, reads, writes)
        (dr, *da), (dk, *db) = written["dquery_ptrs"], written["dkey_ptrs"]
        others = [written["du_ptr"].reshape(batch, H, -1, K).sum(2)] if self.height == RWKV6 else da + db
        return (dr, written["dlog_w_ptr"], dk, scanned["out_ptr"], *others), scanned["last_ptr"]

    def _config(self, job: Job) -> Config:
        return rwkv_config(job.K, job.V, self.operand, self.height, job.compute_capability == 90)

    def _reads(self, job: Job) -> Buffers:
        r, log_w, k, _, *others = job.inputs
        queries, keys, u = ((r,), (k,), others[0]) if self.height == RWKV6 else ((r, others[0]), (k, others[1]), None)
        masks = level_masks(self.height)
        return {"query_ptrs": queries, "key_ptrs": keys, "log_w_ptr": log_w, "u_ptr": u, "masks_ptr": masks}

    def _room(self, job: Job) -> Buffers:
        """For what a scan leaves to the gradients."""
        states = portable.saved(job, self._config(job).scan.chunk, job.K * job.V, self.operand)
        solved = ShapeDtypeStruct(job.inputs[3].shape, self.operand) if self.height == RWKV7 else None
        return {"states_ptr": states, "solved_ptr": solved}

    def _room_for_scores(self, job: Job) -> tuple[ShapeDtypeStruct, ...]:
        chunk = self._config(job).scores.chunk
        return (portable.saved(job, chunk, chunk**2, self.operand),) * self.height**2

    def _ahead(self, job: Job) -> Buffers:
        """What the scans read in place of working it out."""
        config, reads = self._config(job), self._reads(job)
        blocks, stack = config.scores, (ShapeDtypeStruct(job.inputs[0].shape, self.operand),) * self.height
        decayed = (stack, stack, portable.saved(job, blocks.chunk, job.K, "float32")) if config.decayed else None
        writes = {"score_ptrs": self._room_for_scores(job), "decayed_ptrs": decayed}
        written = Launcher(job, self.operand)(rwkv_scores, blocks, triton.cdiv(job.T, blocks.chunk), 1, reads, writes)
        return {"known_score_ptrs": written["score_ptrs"], "decayed_ptrs": written["decayed_ptrs"]}

    def _scan(self, job: Job, v: jax.Array, first: State, ahead: Buffers, reverse: bool, **wanted: Any) -> Buffers:
        reads = self._reads(job) | {"v_ptr": v, "first_ptr": first, "known_score_ptrs": None, "decayed_ptrs": None}
        reads |= ahead
        writes = dict.fromkeys(("maps_ptr", "out_ptr", "score_ptrs", "states_ptr", "solved_ptr"))
        writes |= {"last_ptr": job.states(), **wanted}
        launcher, blocks = Launcher(job, self.operand), self._config(job).scan
        return launcher(rwkv_scan, blocks, triton.cdiv(job.V, blocks.v), job.stretches, reads, writes, REVERSE=reverse)
