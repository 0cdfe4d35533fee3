"""What training adds to a model: LoRA pairs, tuned states, and RWKV-LM's groups for the optimiser."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxlin.layers import parameters as layer_parameters
from jaxlin.layers.parts import Parameters, precise
from jaxlin.layers.placement import placed, spec, wanted
from jaxlin.models import architecture

if TYPE_CHECKING:
    import optax

DOUBLED = "att.w0", "att.time_decay"  # the decay's bias, in RWKV7 and in RWKV6


def lora(key: jax.Array, parameters: Parameters, rank: int, *, targets: Sequence[str] | None = None) -> Parameters:
    """Fresh float32 LoRA pairs for a model, `X.lora_a` [rank, in] and `X.lora_b` [out, rank] beside each `X.weight`.

    `parameters | pairs` is the adapted model: its weight is `W + B A`, and B starts at zero. Differentiate for the
    pairs alone. `targets` names the matrices of each block, such as "att.key", and defaults to all large ones.

    >>> pairs = models.lora(jax.random.key(0), parameters, rank=4, targets=["att.key"])
    >>> pairs["blocks.0.att.key.lora_a"].shape
    (4, 64)
    """
    model = architecture.of("models.lora", parameters)
    rank = layer_parameters.size("models.lora", "rank", rank)
    first = architecture.block(model.shapes, 0)
    known = sorted(name.removesuffix(".weight") for name in first if architecture.is_projection(name, first[name]))
    if targets is not None and (not targets or not set(targets) <= set(known)):
        raise ValueError(f"models.lora: targets must be a list of some of {known}, got {targets!r}.")
    stems, pairs = [f"blocks.{n}.{name}" for n in range(model.layers) for name in targets or known], {}
    for stem, own in zip(stems, jax.random.split(key, len(stems)), strict=True):
        rows, columns = model.shapes[f"{stem}.weight"]
        pairs[f"{stem}.lora_a"] = jax.random.uniform(own, (rank, columns), jnp.float32, -1, 1) * columns**-0.5
        pairs[f"{stem}.lora_b"] = jnp.zeros((rows, rank), jnp.float32)
    return pairs


def merge(parameters: Parameters) -> Parameters:
    """The model with each LoRA pair added to its weight, in the weight's dtype, and so as fast as before.

    >>> models.merge(parameters | models.lora(jax.random.key(0), parameters, rank=4)).keys() == parameters.keys()
    True
    """
    architecture.of("models.merge", parameters)
    merged = dict(parameters)
    for stem in (name.removesuffix(".lora_a") for name in parameters if name.endswith(".lora_a")):
        merged[f"{stem}.weight"] = _merged(*(merged.pop(f"{stem}.{name}") for name in ("weight", "lora_a", "lora_b")))
    return merged


@jax.jit
def _merged(weight: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    with jax.sharding.use_abstract_mesh(jax.typeof(weight).sharding.mesh):
        a, b = (placed(precise(x)) for x in (a, b))
        change = jnp.matmul(b, a, precision="highest", out_sharding=wanted(*spec(weight)))
        return (precise(weight) + change).astype(weight.dtype)


def time_states(parameters: Parameters) -> Parameters:
    """A float32 `blocks.N.att.time_state` [H, V, K] for each block: the model's own, or else zeros.

    `parameters | states` starts every sequence, and every document of `cu_seqlens`, from them.

    >>> models.time_states(parameters)["blocks.0.att.time_state"].shape
    (1, 64, 64)
    """
    model = architecture.of("models.time_states", parameters)
    H, N = model.shapes[f"blocks.0.{model.kind.HEADS}"]
    names = (f"blocks.{n}.{architecture.TIME_STATE}" for n in range(model.layers))
    return {name: jnp.array(parameters.get(name, jnp.zeros((H, N, N))), jnp.float32) for name in names}


def groups(parameters: Any) -> Any:
    """RWKV-LM's group for each parameter of a model or a block, as labels for `optax.partition`.

    "decayed" are the large matrices, which alone get weight decay. "doubled" is the decay's bias, which gets twice the
    learning rate. The rest is "plain". The parameters may be a dict, an Equinox module or a Flax module's state.

    >>> labels = models.groups(parameters)
    >>> labels["head.weight"], labels["blocks.0.att.w0"], labels["blocks.0.att.w1"]
    ('decayed', 'doubled', 'plain')
    """

    def group(path: jax.tree_util.KeyPath, x: jax.Array) -> str:
        name = re.sub(r"\.value$", "", "." + jax.tree_util.keystr(path, simple=True, separator="."))  # Flax's last key
        return (
            "decayed" if architecture.is_projection(name, x.shape) else "doubled" if name.endswith(DOUBLED) else "plain"
        )

    return jax.tree.map_with_path(group, parameters)


def adamw(
    learning_rate: "optax.ScalarOrSchedule", weight_decay: float = 0.1, **options: Any
) -> "optax.GradientTransformation":
    """`optax.adamw`, which takes the other `options`, with RWKV-LM's `groups`.

    >>> moments = models.adamw(6e-4, b2=0.99).init(parameters)
    """
    import optax  # an optional dependency

    def only(label: str) -> Any:
        return lambda tree: jax.tree.map(label.__eq__, groups(tree))

    return optax.chain(
        optax.adamw(learning_rate, weight_decay=weight_decay, mask=only("decayed"), **options),
        optax.masked(optax.scale(2), only("doubled")),
    )
