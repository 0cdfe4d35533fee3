"""Whole RWKV7 and RWKV6 language models: as pure functions here, and as modules in `flax` and `equinox`.

A model is one flat dict of arrays under the official names, such as `blocks.0.att.key.weight`.
"""

from jaxlin.models.checkpoints import load, save
from jaxlin.models.cross_entropy import loss
from jaxlin.models.forward import State, apply, initial_state
from jaxlin.models.initial import init
from jaxlin.models.placement import sharded
from jaxlin.models.sampling import generate
from jaxlin.models.tuning import adamw, groups, lora, merge, time_states

__all__ = [
    "State",
    "adamw",
    "apply",
    "generate",
    "groups",
    "init",
    "initial_state",
    "load",
    "lora",
    "loss",
    "merge",
    "save",
    "sharded",
    "time_states",
]
