"""The methods that the Flax and the Equinox module share."""

from typing import Any, Unpack

import jax
from jax.typing import ArrayLike

from jaxlin import models
from jaxlin.models.forward import Options, State


class Methods:
    """`models.apply`, `loss` and `generate`, on a module's `parameters` and in its `dtype`."""

    def __call__(
        self: Any, tokens: ArrayLike, state: State | None = None, **options: Unpack[Options]
    ) -> tuple[jax.Array, State]:
        return models.apply(self.parameters, tokens, state, dtype=self.dtype, **options)

    def loss(
        self: Any, tokens: ArrayLike, targets: ArrayLike, state: State | None = None, **options: Unpack[Options]
    ) -> jax.Array:
        return models.loss(self.parameters, tokens, targets, state, dtype=self.dtype, **options)

    def generate(self: Any, prompts: Any, steps: int, **options: Any) -> tuple[jax.Array, State]:
        return models.generate(self.parameters, prompts, steps, dtype=self.dtype, **options)
