"""A fresh model."""

from collections.abc import Iterator, Mapping
from typing import Literal

import jax
import jax.numpy as jnp

from jaxlin.layers import parameters
from jaxlin.layers.parts import Parameters
from jaxlin.models import placement
from jaxlin.models.architecture import KINDS

NAME = "models.init"


def init(
    key: jax.Array,
    architecture: Literal["rwkv7", "rwkv6"],
    *,
    vocabulary: int,
    width: int,
    layers: int,
    head_size: int = 64,
    hidden: int | None = None,
    ranks: Mapping[str, int] | None = None,
    sharding: placement.Placement = None,
) -> Parameters:
    """Float32 parameters, as RWKV-LM's training starts from.

    `hidden` is the channel mix's width. `ranks` has those of the low-rank pairs: "w", "a", "v" and "g" in RWKV7, "mix"
    and "decay" in RWKV6. `sharding` is a sharding, or a function from a parameter's name and shape to one.

    >>> models.init(jax.random.key(0), "rwkv7", vocabulary=256, width=64, layers=1)["head.weight"].shape
    (256, 64)
    """
    if architecture not in KINDS:
        raise ValueError(f"{NAME}: architecture must be one of {list(KINDS)}, got {architecture!r}.")
    for name, n in {"vocabulary": vocabulary, "width": width, "layers": layers}.items():
        parameters.size(NAME, name, n)

    def made() -> Iterator[tuple[str, jax.Array]]:  # block by block, so that no device ever holds the whole model
        keys = iter(jax.random.split(key, layers + 2))
        for layer in range(layers):
            block = KINDS[architecture].init(next(keys), width, layer, layers, head_size, hidden=hidden, ranks=ranks)
            yield from ((f"blocks.{layer}.{name}", x) for name, x in block.items())
        yield "emb.weight", jax.random.uniform(next(keys), (vocabulary, width), jnp.float32, -1e-4, 1e-4)
        yield "ln_out.weight", jnp.ones(width, jnp.float32)
        yield "ln_out.bias", jnp.zeros(width, jnp.float32)
        yield "head.weight", parameters.orthogonal(keys, 0.5 * max(1, vocabulary / width) ** 0.5, vocabulary, width)

    return {name: placement.put(name, x, x.shape, sharding) for name, x in made()}
