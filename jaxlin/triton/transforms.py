"""What makes a pair of plans a JAX function: `grad`, `vmap`, `checkpoint`, `pmap` and sharding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxlin import device
from jaxlin.documents import Places
from jaxlin.kernels.plans import Arrays, Plan, saved
from jaxlin.packing import Packing
from jaxlin.sharding import on_rows, vary_like
from jaxlin.triton.compiling import Together
from jaxlin.triton.derivatives import reverse_only, underived
from jaxlin.triton.launch import execute
from jaxlin.triton.partitioning import partitioned


class Op(NamedTuple):
    """An op's plans, for arrays that are named as in kernels/passes.py. Devices may split their rows and heads."""

    forward: Callable[[Arrays, bool], Plan]
    backward: Callable[[Arrays], Plan]
    outputs: tuple[str, ...]  # beside the final state
    leader: str  # an input [..., T, H, width], whose leading axes and sharding the others follow
    own_heads: dict[str, int]  # the head axis of the arrays, and their gradients, where it is not `heads`
    heads: int = -2
    checkpoint_name: str = "jaxlin"  # by which a policy can save the forward pass's results

    def head_axis(self, name: str) -> int | None:
        own = self.own_heads | dict.fromkeys(Places._fields)
        return own.get(name, own.get(name.removeprefix("d"), self.heads))


def apply(
    op: Op, inputs: Arrays, state: jax.Array | None, packing: Packing | Places | None, target: device.Target
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """The outputs and the final state. All operands have the same leading axes and `shard_map` types.

    A state or a cotangent of zeros is left out. With short sequences, moving those would double the time.
    """
    operands, training = {**inputs, **({} if state is None else {"initial_state": state})}, Together()
    results, gradients = (*op.outputs, "final_state"), {name: f"d{name}" for name in operands}

    @jax.custom_vjp
    def function(operands: Arrays, flags: Arrays) -> Arrays:
        inference = _lifted(op, lambda arrays: op.forward(arrays, False), results, False, Together(), target)
        return inference({**operands, **flags})

    def forward(*given: Any) -> tuple[Arrays, Arrays]:
        operands, flags = custom_vjp_primal_tree_values(given)
        found = _lifted(op, lambda arrays: op.forward(arrays, True), results, True, training, target)(operands | flags)
        found = {name: checkpoint_name(x, op.checkpoint_name) for name, x in found.items()}
        operands.pop("initial_state", None)
        return {name: found[name] for name in results}, operands | flags | saved(found)

    def backward(residuals: Arrays, cotangents: Arrays) -> tuple[Arrays, None]:
        seeds = {
            f"d{name}": vary_like(jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x, residuals)
            for name, x in cotangents.items()
            if name in op.outputs or not isinstance(x, SymbolicZero)
        }
        found = _lifted(op, op.backward, tuple(gradients.values()), False, training, target)({**residuals, **seeds})
        return {name: found[each] for name, each in gradients.items()}, None

    function.defvjp(forward, backward, symbolic_zeros=True)
    flags = {} if packing is None else {name: x for name, x in packing._asdict().items() if x is not None}
    found = function(reverse_only(operands), flags)
    return tuple(found[name] for name in op.outputs), found["final_state"]


def _lifted(
    op: Op,
    plan: Callable[[Arrays], Plan],
    wanted: tuple[str, ...],
    save: bool,
    together: Together,
    target: device.Target,
) -> Callable[[Arrays], Arrays]:
    """A pass on arrays with any number of leading axes, to which `vmap` adds its own, and on sharded ones."""

    def on_batch(arrays: Arrays) -> Arrays:
        lead = arrays[op.leader].shape[:-3]
        if 0 in lead:
            row = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(1, *x.shape[len(lead) :])), arrays)
            empty = jax.tree.map(lambda y: jnp.zeros((*lead, *y.shape[1:]), y.dtype), jax.eval_shape(on_batch, row))
            return vary_like(empty, arrays)
        arrays = jax.tree.map(lambda x: x.reshape(math.prod(lead), *x.shape[len(lead) :]), arrays)
        found = execute(plan(arrays), arrays, target, together, wanted)
        found = {name: found[name] for name in wanted} | (saved(found) if save else {})
        return vary_like(jax.tree.map(lambda y: y.reshape(*lead, *y.shape[1:]), found), arrays)

    @jax.custom_batching.custom_vmap
    def call(arrays: Arrays) -> Arrays:
        lead, manual = arrays[op.leader].ndim - 3, jax.sharding.get_abstract_mesh().manual_axes
        rows = on_rows(on_batch, lead, arrays)
        # JAX cannot partition a call inside `shard_map`, nor one that holds the interpreter's callback.
        if rows or manual or target.gpu.compute_capability == device.NO_GPU or jax.device_count() == 1:
            return (rows or on_batch)(arrays)
        return partitioned(on_batch, op.head_axis, op.leader, arrays)(arrays)

    @call.def_vmap
    def _(size: int, mapped: list[Any], arrays: Arrays) -> Any:
        found = call(jax.tree.map(lambda x, m: x if m else jax.lax.broadcast(x, (size,)), arrays, mapped[0]))
        return found, jax.tree.map(lambda _: True, found)

    return underived(call)
