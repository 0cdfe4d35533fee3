"""Where a block's arrays lie on the explicit axes of the current mesh. Without such axes, nothing here does anything.

The input decides how rows and time are split. The weights decide which of the other axes split the heads and the hidden
channels: tensor parallelism. Along any further axis a weight is gathered where it is used: FSDP.
"""

import contextlib
from typing import Any

import jax

from jaxlin import sharding

type Axes = str | tuple[str, ...] | None  # one entry of a partition spec


def explicit_mesh(arrays: Any) -> jax.sharding.AbstractMesh | None:
    """The current mesh, or else that of one of these arrays, if it has explicit axes."""
    current = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)) if current.empty else [current]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def spec(x: jax.Array) -> tuple[Axes, ...]:
    """An entry for each axis of x."""
    given = tuple(jax.typeof(x).sharding.spec)
    return given + (None,) * (x.ndim - len(given))


def wanted(*axes: Axes) -> jax.P | None:
    """An `out_sharding`."""
    return jax.P(*axes) if jax.sharding.get_abstract_mesh().explicit_axes else None


def placed(x: jax.Array, *axes: Axes) -> jax.Array:
    """x with its first axes split so, and whole along the others. Its gradient goes back to where x was."""
    return x if wanted(*axes) is None else jax.reshard(x, wanted(*axes))


def split(x: jax.Array, pieces: int, *candidates: Axes) -> Axes:
    """The mesh axes to split so many pieces over: those of the first candidate that x's tokens leave free."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes or not any(candidates):
        return None
    free = _beside_vmap(mesh) - set(jax.tree.leaves(spec(x)))
    for candidate in candidates:
        axes: tuple[str, ...] = ()
        for name in jax.tree.leaves(candidate):
            if name in free and pieces % sharding.devices(mesh, (*axes, name)) == 0:
                axes += (name,)
        if axes:
            return axes
    return None


def _beside_vmap(mesh: jax.sharding.AbstractMesh) -> set[str]:
    """The axes that no `vmap` around this call maps over. No type shows them, but `shard_map` takes just these."""
    names: set[str] = set()

    def look() -> None:
        names.update(jax.sharding.get_abstract_mesh().manual_axes)

    with contextlib.suppress(ValueError):  # there are none
        jax.eval_shape(jax.shard_map(look, mesh=mesh, in_specs=(), out_specs=None))
    return names
