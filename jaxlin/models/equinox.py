"""A whole model as an Equinox module."""

import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlin.layers.parts import Parameters
from jaxlin.models import architecture
from jaxlin.models.methods import Methods


class Model(eqx.Module, Methods):
    """The parameters from `models.load` or `models.init`. It takes one sequence [T], or any leading axes.

    Calling it, `loss` and `generate` are the functions of `jaxlin.models`, computing in `dtype`.

    >>> logits, state = Model(parameters)(jnp.array([1, 2, 3]))
    """

    parameters: Parameters
    dtype: DTypeLike = eqx.field(static=True)

    def __init__(self, parameters: Parameters, *, dtype: DTypeLike = jnp.bfloat16) -> None:
        architecture.of("Model", parameters)
        self.parameters, self.dtype = dict(parameters), dtype
