"""A whole model as a Flax NNX module."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlin.layers.flax import NamedParameters
from jaxlin.layers.parts import Parameters
from jaxlin.models import architecture
from jaxlin.models.methods import Methods


class Model(NamedParameters, Methods):
    """The parameters from `models.load` or `models.init` as attributes, such as `model.blocks["0"].att.key.weight`.

    LoRA pairs are `nnx.LoRAParam`. Calling it, `loss` and `generate` are the functions of `jaxlin.models`, computing in
    `dtype`.

    >>> logits, state = Model(parameters)(jnp.array([[1, 2, 3]]))
    """

    def __init__(self, parameters: Parameters, *, dtype: DTypeLike = jnp.bfloat16) -> None:
        architecture.of("Model", parameters)
        self.dtype = dtype
        self._set(parameters)
