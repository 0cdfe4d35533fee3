"""Each library's calls for a case, by name. A peer with several settings offers each, and its best counts."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlin
from benchmarks.cases import Case, Inputs
from benchmarks.timing import Contender

type Contenders = dict[str, list[Contender]]

PARAMETERS = ("u", "mix", "log_gamma")
LOWER_BOUND = -0.61  # the peers' fast modes for RWKV7 need this promise about log_w


def jax_step(op: Callable[..., Any], case: Case) -> jax.stages.Wrapped:
    def token(state: jax.Array, arrays: dict[str, jax.Array]) -> Any:
        sequences = {name: x[:, None] for name, x in arrays.items() if x.ndim == 3}
        return op(**arrays | sequences, initial_state=state)[::-1]

    def call(arrays: dict[str, jax.Array], packing: dict[str, jax.Array]) -> tuple[Any, ...]:
        rows = {name: None if name in PARAMETERS else 0 for name in arrays | packing}
        function = jax.vmap(lambda x: op(**x), in_axes=(rows,)) if case.vmap else lambda x: op(**x)
        return function(arrays | packing)[: 1 + case.states]

    def step(arrays: dict[str, jax.Array], cotangents: Any, packing: Any, state: Any) -> tuple[Any, ...]:
        if case.decode and case.T > 1:
            tokens = {name: x.swapaxes(0, 1) for name, x in arrays.items() if x.ndim == 4}
            return jax.lax.scan(lambda state, x: token(state, arrays | x), state, tokens)[::-1]
        if case.decode:
            return op(**arrays, initial_state=state)
        if not case.backward:
            return call(arrays, packing)
        results, pull = jax.vjp(lambda arrays: call(arrays, packing), arrays)
        return *results, *pull(cotangents)

    return jax.jit(step, donate_argnames="state")


def jaxlin_step(case: Case) -> jax.stages.Wrapped:
    return jax_step(functools.partial(getattr(jaxlin, case.op), implementation=case.implementation), case)


def from_jax(step: Callable[..., Any], inputs: Inputs) -> Contender:
    inputs = inputs._replace(state=jax.tree.map(jnp.copy, inputs.state))

    def call() -> Any:
        nonlocal inputs
        result = step(*inputs)
        if inputs.state is not None:
            inputs = inputs._replace(state=result[1])
        return result

    return Contender(call, jax.block_until_ready)


@jax.jit(static_argnames=("harsh", "output_final_state"))
def jla_rwkv7(r: jax.Array, k: jax.Array, v: jax.Array, *, log_w: jax.Array, harsh: bool = False, **others: Any) -> Any:
    from jla.ops.mosaic_gpu.rwkv7 import rwkv7

    others.pop("implementation", None)
    return rwkv7(q=r, k=k, v=v, w=log_w, **others, lower_bound=None if harsh else LOWER_BOUND)


def jla(case: Case, inputs: Inputs) -> Contenders:
    from jla.ops.mosaic_gpu.scalar_gate import simple_gla

    def as_retention(g: jax.Array, log_gamma: jax.Array | None = None, **others: Any) -> Any:
        return simple_gla(g=g if log_gamma is None else jnp.broadcast_to(log_gamma, g.shape), **others)

    ops: dict[str, Any] = {"rwkv7": functools.partial(jla_rwkv7, harsh=case.harsh), "retention": as_retention}
    if case.op not in ops or case.dtype != "bfloat16" or case.K not in (64, 128) or case.decode:
        return {}
    if case.op == "retention":  # as an argument: XLA would take many seconds to fold a constant
        g = jnp.broadcast_to(jnp.asarray(jaxlin.retnet_log_gamma(case.H)), (case.B, case.T, case.H))
        inputs = inputs._replace(packing=inputs.packing | {"g": g})
    step = jax_step(functools.partial(ops[case.op], output_final_state=case.states), case)
    return {"jla": [from_jax(step, inputs)]}


def untune_fla() -> None:
    """Before fla is imported, leave each kernel its configuration nearest to 4 warps, 3 stages and blocks of 64.

    Tuning fla for every case of the sweep would take many hours.
    """
    from triton.runtime.autotuner import Autotuner

    def distance(config: Any) -> float:
        blocks = [size for size in config.kwargs.values() if isinstance(size, int) and size >= 16]
        return sum(
            abs(math.log2(x / y))
            for x, y in [(config.num_warps, 4), (config.num_stages, 3), *((n, 64) for n in blocks)]
        )

    def with_one(self: Any, fn: Any, arg_names: Any, configs: Any, *arguments: Any, **keywords: Any) -> None:
        initialise(self, fn, arg_names, sorted(configs, key=distance)[:1], *arguments, **keywords)

    initialise, Autotuner.__init__ = Autotuner.__init__, with_one


def fla_calls(case: Case) -> dict[str, list[Callable[..., Any]]]:
    """Functions of the tensors, under jaxlin's names, that return the op's results."""
    from fla.modules.token_shift import token_shift
    from fla.ops.retention import chunk_retention, fused_recurrent_retention, parallel_retention
    from fla.ops.rwkv6 import chunk_rwkv6, fused_recurrent_rwkv6
    from fla.ops.rwkv7 import chunk_rwkv7, fused_recurrent_rwkv7
    from fla.ops.rwkv7.fused_addcmul import fused_addcmul_rwkv7

    def renamed(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
        settings |= {"output_final_state": True} if case.states or case.decode else {}
        return lambda **x: function(**{name.removeprefix("log_"): y for name, y in x.items()}, **settings)

    def shift(x: Any, mix: Any, delta: Any = None, **options: Any) -> Any:
        return (fused_addcmul_rwkv7(x, token_shift(x, **options) if delta is None else delta, *mix[:, None, None]),)

    if case.op == "token_shift_mix":
        return {} if case.states or case.decode else {"fla": [shift]}
    if case.learned or (case.decode and case.T > 1) or (case.packed and case.states):
        return {}
    fast = [renamed(chunk_rwkv7, chunk_size=size, lower_bound=LOWER_BOUND) for size in (32, 64) if not case.harsh]
    stepping, chunked = {
        "rwkv7": (renamed(fused_recurrent_rwkv7, scale=1.0), [renamed(chunk_rwkv7, chunk_size=16), *fast]),
        "rwkv6": (renamed(fused_recurrent_rwkv6, scale=1.0), [renamed(chunk_rwkv6, scale=1.0)]),
        "retention": (renamed(fused_recurrent_retention), [renamed(chunk_retention)]),
    }[case.op]
    short = [renamed(parallel_retention)] * (case.op == "retention" and 1 < case.T <= 1024 and not case.states)
    return {"fla": [stepping] * (case.T <= 256 and not case.backward) + chunked * (not case.decode) + short}


def fla(case: Case, inputs: Inputs) -> Contenders:
    import torch

    def shared(x: jax.Array) -> Any:
        return torch.from_dlpack(x).flatten(0, 1)[None] if case.packed and x.ndim > 2 else torch.from_dlpack(x)

    tensors = {name: shared(x).requires_grad_(case.backward) for name, x in inputs.arrays.items()}
    cotangents = [shared(x) for x in jax.tree.leaves(inputs.cotangents)]
    options = {} if inputs.state is None else {"initial_state": shared(inputs.state)}
    if case.packed:
        starts = np.flatnonzero(np.diff(np.asarray(inputs.packing["segment_ids"]), prepend=-1))
        options["cu_seqlens"] = torch.tensor([*starts, case.B * case.T], device="cuda")

    def call(function: Callable[..., Any]) -> tuple[Any, ...]:
        results = jax.tree.leaves(function(**tensors, **options)[: len(inputs.cotangents)])
        return results[0].detach(), case.backward and torch.autograd.grad(results, list(tensors.values()), cotangents)

    return {
        name: [Contender(functools.partial(call, each), lambda _: torch.cuda.synchronize()) for each in functions]
        for name, functions in fla_calls(case).items()
    }


PEERS = {"jla": jla, "fla": fla}


def peer_contenders(peer: str, case: Case, inputs: Inputs) -> Contenders:
    """The peers have no mask, so they compute the padding too, and they take the rows of a `vmap` as a batch."""
    if case.documents:
        return {}
    packing = {name: x for name, x in inputs.packing.items() if name != "mask"}
    return PEERS[peer](dataclasses.replace(case, vmap=False), inputs._replace(packing=packing))
