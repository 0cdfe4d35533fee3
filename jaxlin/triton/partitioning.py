"""Kernels under plain `jit` with sharded arrays. XLA would gather the operands of a call that it cannot see into."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding

from jaxlin.sharding import devices


def partitioned(function: Callable[..., Any], heads: Any, result_heads: Any, lead: int, *operands: Any) -> Any:
    """Call `function` on each device's rows and heads. Any other axis is gathered.

    Every array has `lead` leading axes. The first operand decides the sharding. `heads` and `result_heads` are
    prefixes of the operands and the results: the negative number of each array's head axis, or 0 if it has none.
    """
    results = jax.eval_shape(function, *operands)
    heads, result_heads = jax.tree.broadcast(heads, operands), jax.tree.broadcast(result_heads, results)
    others = (f"other{n}" for n in itertools.count())

    def factors(arrays: Any, axes: Any) -> str:
        return ", ".join(
            " ".join(["...", *("h" if n == head else next(others) for n in range(lead - x.ndim, 0))])
            for x, head in zip(jax.tree.leaves(arrays), jax.tree.leaves(axes), strict=True)
        )

    def partition(mesh: jax.sharding.Mesh, given: Any, _: Any) -> Any:
        first, head = jax.tree.leaves(given)[0], jax.tree.leaves(heads)[0]
        # An uneven split would leave padding in a shard.
        spec = [
            None if size % devices(mesh, axes) else axes
            for axes, size in zip(first.sharding.spec, first.shape, strict=True)
        ]

        def sharding(x: Any, own: int) -> NamedSharding:
            rest = (spec[head] if n == own else None for n in range(lead - x.ndim, 0))
            return NamedSharding(mesh, jax.P(*spec[:lead], *rest))

        return mesh, function, jax.tree.map(sharding, results, result_heads), jax.tree.map(sharding, given, heads)

    call = custom_partitioning(function)
    call.def_partition(partition, sharding_rule=f"{factors(operands, heads)} -> {factors(results, result_heads)}")
    return call(*operands)
