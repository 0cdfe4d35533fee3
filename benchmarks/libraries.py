"""Each library's call for a case. A peer with several settings offers each, and its best counts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxlin
from benchmarks.cases import Case, Inputs
from benchmarks.timing import Contender

LOWER_BOUND = -0.61  # the peers' fast modes need this promise about log_w


def compile_jax(op: Callable[..., Any], case: Case, inputs: Inputs) -> jax.stages.Compiled:
    def step(arrays: dict[str, jax.Array], dout: jax.Array, segment_ids: jax.Array | None) -> tuple[Any, ...]:
        if not case.backward:
            return (op(**arrays, segment_ids=segment_ids)[0],)
        out, pull = jax.vjp(lambda arrays: op(**arrays, segment_ids=segment_ids)[0], arrays)
        return out, *pull(dout)

    return jax.jit(step).lower(inputs.arrays, inputs.dout, inputs.segment_ids).compile()


def from_jax(compiled: jax.stages.Compiled, inputs: Inputs) -> Contender:
    return Contender(lambda: compiled(inputs.arrays, inputs.dout, inputs.segment_ids), jax.block_until_ready)


def compile_jaxlin(case: Case, inputs: Inputs) -> jax.stages.Compiled:
    return compile_jax(functools.partial(jaxlin.rwkv7, implementation=case.implementation), case, inputs)


def jla(case: Case, inputs: Inputs) -> list[Contender]:
    from jla.ops.mosaic_gpu.rwkv7 import rwkv7

    def op(r: jax.Array, log_w: jax.Array, **others: jax.Array) -> Any:
        return rwkv7(q=r, w=log_w, **others, lower_bound=None if case.harsh else LOWER_BOUND)

    return [from_jax(compile_jax(op, case, inputs), inputs)]


def fla(case: Case, inputs: Inputs) -> list[Contender]:
    import torch
    from fla.ops.rwkv7 import chunk_rwkv7

    def shared(x: jax.Array) -> Any:
        return torch.from_dlpack(x).flatten(0, 1)[None] if case.packed else torch.from_dlpack(x)

    tensors = {name.removeprefix("log_"): shared(x).requires_grad_(case.backward) for name, x in inputs.arrays.items()}
    dout, options = shared(inputs.dout), {}
    if case.packed:
        starts = np.flatnonzero(np.diff(np.asarray(inputs.segment_ids), prepend=-1))
        options["cu_seqlens"] = torch.tensor([*starts, case.B * case.T], device="cuda")

    def call(**settings: Any) -> tuple[Any, ...]:
        out = chunk_rwkv7(**tensors, **options, **settings)[0]
        return (out.detach(), torch.autograd.grad(out, list(tensors.values()), dout)) if case.backward else (out,)

    settings: list[dict[str, Any]] = [{"chunk_size": 16}]
    if not case.harsh:
        settings += [{"chunk_size": size, "lower_bound": LOWER_BOUND} for size in (32, 64)]
    return [Contender(functools.partial(call, **each), lambda _: torch.cuda.synchronize()) for each in settings]


PEERS = {"jla": jla, "fla": fla}
