"""Tiny whole models, and their logits straight from the blocks."""

import functools

import jax
import numpy as np
import pytest
from blocks import noise

from jaxlin import models
from jaxlin.models import architecture

C, VOCABULARY, LAYERS = 16, 24, 2
both = pytest.mark.parametrize("kind", architecture.KINDS)
RANKS = {"rwkv7": {"w": 3, "a": 4, "v": 5, "g": 6}, "rwkv6": {"mix": 3, "decay": 4}}
TOKENS = np.int32(np.random.default_rng(0).integers(VOCABULARY, size=(2, 7)))
EXACT = {"dtype": np.float32, "implementation": "reference"}  # which also compiles soonest


@functools.cache
def parameters(kind="rwkv7"):
    """With noise in every one."""
    sizes = {"vocabulary": VOCABULARY, "width": C, "layers": LAYERS, "head_size": 8, "hidden": 20}
    shapes = jax.eval_shape(lambda: models.init(jax.random.key(0), kind, **sizes, ranks=RANKS[kind]))
    return {name: 0.4 * noise(*x.shape, seed=n) for n, (name, x) in enumerate(shapes.items())}


def tuning(kind="rwkv7"):
    """Tuned states and LoRA pairs, with noise."""
    p = parameters(kind)
    shapes = jax.eval_shape(lambda: models.time_states(p) | models.lora(jax.random.key(0), p, 2))
    return {name: 0.3 * noise(*x.shape, seed=n) for n, (name, x) in enumerate(shapes.items())}


def by_blocks(kind, p, tokens, states=(None,) * LAYERS, **options):
    x, shared = p["emb.weight"][tokens], [None] * (kind == "rwkv7")
    for n, state in enumerate(states):
        block = architecture.KINDS[kind].block
        x, *shared, _ = block(architecture.block(p, n), x, *shared, state, implementation="reference", **options)
    with jax.numpy_rank_promotion("allow"):
        return (jax.nn.standardize(x) * p["ln_out.weight"] + p["ln_out.bias"]) @ p["head.weight"].T


def cross_entropy(logits, targets):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(targets, VOCABULARY)).sum() / np.float32((targets >= 0).sum())
