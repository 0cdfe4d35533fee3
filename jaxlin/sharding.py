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


def on_shards(
    function: Callable[..., Any], target: Target, axes: Any, result_axes: Any, *operands: Any
) -> Callable[[], Any]:
    """The call `function(target, *operands)`. On a mesh with explicit axes, each device runs it on its own shards.

    `axes` and `result_axes` are prefixes of the operands and the results, with a string for each array: "..." for the
    leading axes, then "T" for time, "N" for documents and "H" or "G" for heads. No other letter is ever split. Among
    the first operand's arrays, which have time and heads, the first that is sharded decides.
    """
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return functools.partial(function, target, *operands)
    arrays, strings = jax.tree.leaves(operands[0]), jax.tree.leaves(jax.tree.broadcast(axes[0], operands[0]))
    found = [(jax.typeof(x).sharding.spec, len(s.lstrip("."))) for x, s in zip(arrays, strings, strict=True)]
    given, named = next((each for each in found if any(each[0])), found[0])
    lead, (time, heads) = given[:-named], given[-named:][:2]
    split = {"T": time, "H": heads, "G": heads}
    by_document = any("N" in s.lstrip(".")[:1] for s in jax.tree.leaves(result_axes))  # then time is gathered
    if target.time_axis_name is None and devices(mesh, time) > 1 and not by_document:
        target, local = target._replace(time_axis_name=time), split
    else:
        local = split | {"T": None}

    def specs(strings: Any, split: dict[str, Any]) -> Any:
        return jax.tree.map(lambda s: jax.P(*lead * s.startswith("..."), *map(split.get, s.lstrip("."))), strings)

    mapped = _mapped(functools.partial(function, target), mesh, specs(axes, local), specs(result_axes, local))
    return lambda: _resharded(mapped(*operands), mesh, specs(result_axes, split))


def on_rows(function: Callable[[Any], Any], lead: int, arrays: Any) -> Callable[[Any], Any] | None:
    """`function` on each device's rows, if any of the arrays' `lead` leading axes are sharded explicitly.

    `on_shards` cannot see the axes that `vmap` maps over, so they come here still sharded.
    """
    for each in (jax.typeof(x).sharding for x in jax.tree.leaves(arrays)):
        if any(rows := each.spec[:lead]):
            return _mapped(function, each.mesh, jax.P(*rows), jax.P(*rows))
    return None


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
    function: Callable[..., Any], mesh: jax.sharding.AbstractMesh, specs: Any, result_specs: Any
) -> Callable[..., Any]:
    """`shard_map` over the whole mesh or, if it has automatic axes, over those that the specs name."""
    names = set(jax.tree.leaves([tuple(spec) for spec in jax.tree.leaves(specs)]))

    def call(*operands: Any) -> Any:
        # JAX cannot lower a `shard_map` that leaves the backward pass new values which vary over an outer one.
        local = _recomputed(function) if any(map(_varying, jax.tree.leaves(operands))) else function
        manual = names if mesh.auto_axes else set()
        mapped = jax.shard_map(local, mesh=mesh, axis_names=manual, in_specs=specs, out_specs=result_specs)
        return (mapped if names else function)(*_resharded(operands, mesh, specs))

    return call
