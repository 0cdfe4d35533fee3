"""What makes a pair of kernel passes a JAX function: `grad`, `vmap`, `checkpoint`, `pmap` and `shard_map`."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxlin.packing import Packing
from jaxlin.sharding import vary_like

type Arrays = tuple[jax.Array, ...]
type State = jax.Array | None

CHECKPOINT_NAME = "jaxlin"


class Passes(Protocol):
    """An op's kernels. Every array has exactly one leading axis, the batch.

    None stands for a state or a gradient of zeros. With short sequences, moving those would double the time.
    """

    def forward(
        self, inputs: Arrays, state: State, packing: Packing | None, *, save: bool
    ) -> tuple[Any, jax.Array, Any]:
        """The output, the final state and, if `save`, what `backward` needs."""

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Any, dout: Any, dstate: State
    ) -> tuple[Arrays, State]:
        """The gradients of the inputs and of the initial state."""


def apply(passes: Passes, inputs: Arrays, state: State, packing: Packing | None) -> tuple[Any, jax.Array]:
    """Run `passes` on operands with the same leading axes and `shard_map` types. The first is [..., T, H, K]."""
    has_state = state is not None

    @jax.custom_vjp
    def op(*operands: Any) -> Any:
        return _batched(functools.partial(passes.forward, save=False))(*operands)[:2]

    def forward(*operands: Any) -> Any:
        inputs, state, packing = custom_vjp_primal_tree_values(operands)
        results = _batched(functools.partial(passes.forward, save=True))(inputs, state, packing)
        out, state, saved = jax.tree.map(lambda x: checkpoint_name(x, CHECKPOINT_NAME), results)
        return (out, state), (inputs, packing, saved)

    def backward(residuals: Any, cotangents: Any) -> Any:
        dout = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x, cotangents[0])
        dfinal = None if isinstance(cotangents[1], SymbolicZero) else cotangents[1]
        gradients, dinitial = _batched(passes.backward)(*residuals, dout, dfinal)
        return gradients, dinitial if has_state else None, None

    op.defvjp(forward, backward, symbolic_zeros=True)
    return op(inputs, state, packing)


def _batched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function of one leading axis take any number, to which `vmap` adds its own."""

    @jax.custom_batching.custom_vmap
    def call(*operands: Any) -> Any:
        lead = jax.tree.leaves(operands)[0].shape[:-3]
        results = function(*jax.tree.map(lambda x: x.reshape(math.prod(lead), *x.shape[len(lead) :]), operands))
        return vary_like(jax.tree.map(lambda y: y.reshape(*lead, *y.shape[1:]), results), operands)

    @call.def_vmap
    def _(size: int, mapped: list[Any], *operands: Any) -> Any:
        results = call(*jax.tree.map(lambda x, m: x if m else jax.lax.broadcast(x, (size,)), operands, tuple(mapped)))
        return results, jax.tree.map(lambda _: True, results)

    return call
