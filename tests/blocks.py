"""Tiny blocks of every kind, behind one signature."""

import functools

import jax
import numpy as np
import pytest

from jaxlin.layers import retnet, rwkv6, rwkv7

C, H = 16, 2
MODULES = {"rwkv7": rwkv7, "rwkv6": rwkv6, "retnet": retnet}
every_block = pytest.mark.parametrize("kind", MODULES)


def noise(*shape, seed=0):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


@functools.cache
def parameters(kind):
    sizes = (C,) if kind == "retnet" else (C, 1, 2, C // H)
    shapes = jax.eval_shape(lambda: MODULES[kind].init(jax.random.key(0), *sizes))
    return {name: 0.3 * noise(*x.shape, seed=n) for n, (name, x) in enumerate(shapes.items())}


def block(kind, p, x, state=None, **options):
    """The output and the state. RWKV7 takes a constant for `v_first`."""
    with jax.default_matmul_precision("highest"):
        if kind == "rwkv7":
            return rwkv7.block(p, x, jax.lax.stop_gradient(-x), state, **options)[::2]
        return MODULES[kind].block(p, x, state, **options, **{"heads": H} if kind == "retnet" else {})


def by_path(tree):
    """As `assert_close` takes it."""
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(jax.device_get(tree))}
