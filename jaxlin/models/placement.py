"""Where a model's parameters go: FSDP and tensor parallelism."""

from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from jaxlin.layers.parameters import Shape
from jaxlin.models.architecture import is_projection

type Rule = Callable[[str, Shape], jax.sharding.Sharding]  # from a parameter's name and shape
type Placement = jax.sharding.Sharding | Rule | None

BACK_TO_RESIDUAL = ("att.output.weight", "ffn.value.weight")


def sharded(mesh: jax.sharding.Mesh, *, fsdp: str | None = None, tensor: str | None = None) -> Rule:
    """A `sharding` for `load` and `init`, which splits the large matrices over these axes of the mesh.

    `fsdp` should be the axis that splits the batch. `tensor` splits the heads, the hidden channels and the vocabulary.
    Vectors, low-rank matrices and a size that its axis does not divide stay whole.

    >>> mesh = jax.make_mesh((1, 1), ("data", "model"))
    >>> tuple(models.sharded(mesh, fsdp="data", tensor="model")("head.weight", (256, 64)).spec)
    ('model', 'data')
    """
    named = [axis for axis in (fsdp, tensor) if axis is not None]
    if len(set(named) & set(mesh.axis_names)) < len(named):
        raise ValueError(f"models.sharded: fsdp and tensor must be different axes of {mesh.axis_names}, got {named}.")

    def rule(name: str, shape: Shape) -> jax.sharding.Sharding:
        if not is_projection(name, shape):
            return jax.NamedSharding(mesh, jax.P())
        axes = (fsdp, tensor) if name.endswith(BACK_TO_RESIDUAL) else (tensor, fsdp)
        fitting = (axis if axis and n % mesh.shape[axis] == 0 else None for axis, n in zip(axes, shape, strict=True))
        return jax.NamedSharding(mesh, jax.P(*fitting))

    return rule


def put(name: str, x: ArrayLike, shape: Shape, sharding: Placement) -> jax.Array:
    return jax.device_put(x, sharding(name, shape) if callable(sharding) else sharding)
