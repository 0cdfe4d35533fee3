"""How many of RWKV7's chunks are careful, and so slower, while the model in examples/train.py trains."""

import argparse
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxlin
from examples import train
from jaxlin.kernels.careful import MOST_COUPLING, SIGNED_WEIGHT

CHUNK, WARP_ROWS = 64, 16  # of the Hopper kernels


def careful_share(log_w: jax.Array, a: jax.Array, b: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """By the kernels' own measure, for RWKV7's mild decays."""
    log_w, a, b = (jnp.float32(x).reshape(-1, CHUNK, *x.shape[-2:]) for x in (log_w, a, b))
    G, ids = jnp.cumsum(log_w, 1), segment_ids.reshape(-1, 1, 1, CHUNK)
    ab = jnp.tril(jnp.einsum("cihk,cjhk->chij", a * jnp.exp(G - log_w), b * jnp.exp(-G)), -1) * (ids == ids.mT)
    rows = ab.reshape(*ab.shape[:2], -1, WARP_ROWS, CHUNK)
    coupling = (abs(rows) + 2 * rows**2).sum(-1).max(-1) + SIGNED_WEIGHT.value * abs(rows.sum((-2, -1)))
    return (coupling.max(-1) > MOST_COUPLING.value).mean()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.careful", description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps, rwkv7, shares = parser.parse_args().steps, jaxlin.rwkv7, []

    def watched(*arrays: jax.Array, **named: Any) -> tuple[jax.Array, jax.Array]:
        share = careful_share(*(named[name] for name in ("log_w", "a", "b", "segment_ids")))
        jax.debug.callback(lambda x: shares.append(float(x)), share, ordered=True)
        return rwkv7(*arrays, **named)

    with mock.patch.object(jaxlin, "rwkv7", watched):
        train.train(jaxlin.default_implementation(), steps)
    jax.effects_barrier()
    by_step = np.reshape(shares, (steps, -1))
    for step in np.unique(np.linspace(0, steps - 1, 4, dtype=int)):
        print(f"step {step:4}:", ", ".join(f"{share:.0%} in layer {n}" for n, share in enumerate(by_step[step])))


if __name__ == "__main__":
    main()
