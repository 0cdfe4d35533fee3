"""Kernels under plain `jit` with sharded arrays. XLA would gather the operands of a call that it cannot see into."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding

from jaxlin.kernels.plans import Arrays
from jaxlin.sharding import devices


def partitioned(
    function: Callable[[Arrays], Arrays], head_axis: Callable[[str], int | None], leader: str, arrays: Arrays
) -> Callable[[Arrays], Arrays]:
    """`function` for such arrays, run on each device's rows and heads. Any other axis is gathered.

    The `leader` is [..., T, H, width] and decides the sharding. Every array has its leading axes.
    """
    results, lead = jax.eval_shape(function, arrays), arrays[leader].ndim - 3
    others = (f"other{n}" for n in itertools.count())

    def factors(arrays: Arrays) -> str:
        return ", ".join(
            " ".join(["...", *("h" if n == head_axis(name) else next(others) for n in range(lead - x.ndim, 0))])
            for name, x in sorted(arrays.items())
        )

    def partition(mesh: jax.sharding.Mesh, given: tuple[Arrays], _: Any) -> Any:
        first = given[0][leader]
        # An uneven split would leave padding in a shard.
        spec = [
            None if size % devices(mesh, axes) else axes
            for axes, size in zip(first.sharding.spec, first.shape, strict=True)
        ]

        def shardings(arrays: Arrays) -> Arrays:
            def rest(name: str, x: Any) -> list[Any]:
                return [spec[head_axis(leader) or 0] if n == head_axis(name) else None for n in range(lead - x.ndim, 0)]

            return {name: NamedSharding(mesh, jax.P(*spec[:lead], *rest(name, x))) for name, x in arrays.items()}

        return mesh, function, shardings(results), (shardings(given[0]),)

    call = custom_partitioning(function)
    call.def_partition(partition, sharding_rule=f"{factors(arrays)} -> {factors(results)}")
    return call
