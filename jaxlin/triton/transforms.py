"""What makes a pair of kernel passes a JAX function: `grad`, `vmap`, `checkpoint`, `pmap` and sharding."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxlin import device
from jaxlin.packing import Packing
from jaxlin.sharding import on_rows, vary_like
from jaxlin.triton.compiling import Together
from jaxlin.triton.derivatives import reverse_only, underived
from jaxlin.triton.partitioning import partitioned

type Arrays = tuple[jax.Array, ...]
type State = jax.Array | None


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


def apply(
    passes: Passes,
    inputs: Arrays,
    state: State,
    packing: Packing | None,
    target: device.Target,
    heads: int = -2,
    state_heads: int = -3,
    name: str = "jaxlin",
) -> tuple[Any, jax.Array]:
    """Run `passes` on operands with the same leading axes and `shard_map` types. The first is [..., T, H, K].

    Devices may split the work along the axis `state_heads` of the states, and `heads` of all else but the packing.
    A `jax.checkpoint` policy can save the forward pass's results by `name`.
    """
    has_state, inference, training = state is not None, Together(), Together()

    def run_forward(save: bool, *operands: Any) -> Any:
        function = (training if save else inference).add("forward", functools.partial(passes.forward, save=save))
        return _lifted(function, target, (heads, state_heads, 0), (heads, state_heads, heads))(*operands)

    @jax.custom_vjp
    def op(*operands: Any) -> Any:
        return run_forward(False, *operands)[:2]

    def forward(*operands: Any) -> Any:
        inputs, state, packing = custom_vjp_primal_tree_values(operands)
        results = run_forward(True, inputs, state, packing)
        out, state, saved = jax.tree.map(lambda x: checkpoint_name(x, name), results)
        return (out, state), (inputs, packing, saved)

    def backward(residuals: Any, cotangents: Any) -> Any:
        dout = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x, cotangents[0])
        dfinal = None if isinstance(cotangents[1], SymbolicZero) else cotangents[1]
        function = training.add("backward", passes.backward)
        function = _lifted(function, target, (heads, 0, heads, heads, state_heads), (heads, state_heads))
        gradients, dinitial = function(*residuals, vary_like(dout, residuals), dfinal)
        return gradients, dinitial if has_state else None, None

    op.defvjp(forward, backward, symbolic_zeros=True)
    return op(*reverse_only((inputs, state)), packing)


def _lead(operands: Any) -> int:
    return jax.tree.leaves(operands)[0].ndim - 3


def _lifted(function: Callable[..., Any], target: device.Target, heads: Any, result_heads: Any) -> Callable[..., Any]:
    """Let a function of one leading axis take any number, to which `vmap` adds its own, and sharded arrays."""

    def folded(*operands: Any) -> Any:
        lead = jax.tree.leaves(operands)[0].shape[:-3]
        if 0 in lead:
            row = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(1, *x.shape[len(lead) :])), operands)
            empty = jax.tree.map(lambda y: jnp.zeros((*lead, *y.shape[1:]), y.dtype), jax.eval_shape(function, *row))
            return vary_like(empty, operands)
        results = function(*jax.tree.map(lambda x: x.reshape(math.prod(lead), *x.shape[len(lead) :]), operands))
        return jax.tree.map(lambda y: y.reshape(*lead, *y.shape[1:]), results)

    def local(*operands: Any) -> Any:
        # JAX cannot partition a call inside `shard_map`, nor one that holds the interpreter's callback.
        manual, interpreted = jax.sharding.get_abstract_mesh().manual_axes, target.compute_capability == device.NO_GPU
        if manual or interpreted or jax.device_count() == 1:
            return folded(*operands)
        return partitioned(folded, heads, result_heads, _lead(operands), *operands)

    @jax.custom_batching.custom_vmap
    def call(*operands: Any) -> Any:
        return on_rows(local, _lead(operands), *operands)

    @call.def_vmap
    def _(size: int, mapped: list[Any], *operands: Any) -> Any:
        results = call(*jax.tree.map(lambda x, m: x if m else jax.lax.broadcast(x, (size,)), operands, tuple(mapped)))
        return results, jax.tree.map(lambda _: True, results)

    return underived(call)
