"""An RWKV7 forward and backward pass, checked against the token-by-token scan."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxlin

B, T, H, K = 2, 500, 4, 64

r, k, v, z, kk, rate, target = np.random.default_rng(0).normal(size=(7, B, T, H, K))
kk /= np.linalg.norm(kk, axis=-1, keepdims=True)
inputs = {"r": r, "k": k, "v": v, "log_w": -0.6065 * jax.nn.sigmoid(z), "a": -kk, "b": kk * jax.nn.sigmoid(rate)}
inputs = {name: jnp.asarray(x, jnp.bfloat16) for name, x in inputs.items()}


@functools.partial(jax.jit, static_argnames="implementation")
def forward_and_backward(
    inputs: dict[str, jax.Array], implementation: jaxlin.Implementation | None = None
) -> dict[str, jax.Array]:
    def loss(inputs: dict[str, Any]) -> tuple[jax.Array, dict[str, jax.Array]]:
        out, state = jaxlin.rwkv7(**inputs, implementation=implementation)
        return jnp.mean(out.astype(jnp.float32) * target), {"out": out, "state": state}

    gradients, results = jax.grad(loss, has_aux=True)(inputs)
    return results | {f"d{name}": x for name, x in gradients.items()}


got = forward_and_backward(inputs)
want = forward_and_backward(jax.tree.map(jnp.float32, inputs), "reference")

print(f'rwkv7 ran "{jaxlin.default_implementation()}" on {jax.devices()[0].device_kind}, in bfloat16.')
print("Relative distance from the float32 scan:")
for name in want:
    print(f"  {name:7} {jnp.linalg.norm(jnp.float32(got[name]) - want[name]) / jnp.linalg.norm(want[name]):.1e}")
