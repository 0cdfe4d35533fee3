"""Types under `shard_map`, `pmap` and explicit meshes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlin.device import Target


def vary_like[T](tree: T, like: object) -> T:
    """Mark every array in `tree` as varying over each mesh axis that some array in `like` varies over.

    Scan carries and custom derivatives need matching types. Transposed, this sums the gradient of a shared input.
    """
    axes = frozenset().union(*map(_varying, jax.tree.leaves(like)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(sorted(axes - _varying(x), key=str)), to="varying"), tree)


def _varying(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def stack(arrays: list[jax.Array], axis: int) -> jax.Array:
    """`jnp.stack`, which under `vmap` over an explicit axis refuses a constant beside a mapped array."""
    return jnp.concatenate([jnp.expand_dims(x, axis) for x in arrays], axis)


def devices(mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh, axes: str | tuple[str, ...] | None) -> int:
    """How many devices one entry of a partition spec stands for."""
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(axes))


def on_shards(function: Callable[..., Any], target: Target, axes: Any, result_axes: Any, *operands: Any) -> Any:
    """`function(target, *operands)`. On a mesh with explicit axes, each device runs it on its own shards.

    `axes` and `result_axes` are prefixes of the operands and the results, with a string for each array: "..." for the
    leading axes, then "t" for time, "h" for heads and "-" for an axis that is never split. The first operand's arrays
    have one shape up to their heads, and the first of them that is sharded decides.
    """
    types = [jax.typeof(x).sharding for x in jax.tree.leaves(operands[0])]
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(target, *operands)
    given = next((x.spec for x in types if any(x.spec)), types[0].spec)
    names = axes[0].removeprefix("...")
    lead, split = given[: -len(names)], dict(zip(names, given[-len(names) :], strict=True)) | {"-": None}
    if target.time_axis_name is None and devices(mesh, split["t"]) > 1:
        target = target._replace(time_axis_name=split["t"])
        local = split
    else:
        local = split | {"t": None}

    def specs(strings: Any, split: dict[str, Any]) -> Any:
        return jax.tree.map(lambda s: jax.P(*lead * s.startswith("..."), *map(split.get, s.lstrip("."))), strings)

    results = _mapped(
        functools.partial(function, target), mesh, specs(axes, local), specs(result_axes, local), operands
    )
    return _resharded(results, mesh, specs(result_axes, split))


def on_rows(function: Callable[..., Any], lead: int, *operands: Any) -> Any:
    """`function(*operands)`, on each device's rows where `lead` leading axes are sharded explicitly.

    `on_shards` cannot see the axes that `vmap` maps over, so they come here still sharded.
    """
    types = [jax.typeof(x).sharding for x in jax.tree.leaves(operands)]
    for each in types:
        if any(rows := each.spec[:lead]):
            return _mapped(function, each.mesh, jax.P(*rows), jax.P(*rows), operands)
    return function(*operands)


def _recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, which keeps only its operands for the backward pass, under any checkpoint policy."""
    call = jax.custom_vjp(function)
    call.defvjp(
        lambda *operands: (call(*operands), operands), lambda operands, seeds: jax.vjp(function, *operands)[1](seeds)
    )
    return call


def _resharded(arrays: Any, mesh: jax.sharding.AbstractMesh, specs: Any) -> Any:
    return jax.reshard(arrays, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))


def _mapped(
    function: Callable[..., Any], mesh: jax.sharding.AbstractMesh, specs: Any, result_specs: Any, operands: Any
) -> Any:
    """`shard_map` over the whole mesh or, if it has automatic axes, over those that the specs name."""
    names = set(jax.tree.leaves([tuple(spec) for spec in jax.tree.leaves(specs)]))
    if names:
        names = names if mesh.auto_axes else set()
        # JAX cannot lower a `shard_map` that leaves the backward pass new values which vary over an outer one.
        function = _recomputed(function) if any(map(_varying, jax.tree.leaves(operands))) else function
        function = jax.shard_map(function, mesh=mesh, axis_names=names, in_specs=specs, out_specs=result_specs)
    return function(*_resharded(operands, mesh, specs))
