"""The loss, piece by piece, so that only one piece's logits are ever held."""

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jaxlin import sharding
from jaxlin.layers import parts
from jaxlin.layers.parts import Parameters, precise
from jaxlin.layers.placement import placed, spec
from jaxlin.models import forward, stack
from jaxlin.ops import checks

NAME = "models.loss"
LOGITS_IN_A_PIECE = 2**28  # 4096 tokens of the official vocabulary, whose products still fill a GPU
MOST_PIECES = 16  # each adds to the head's whole gradient


def loss(
    parameters: Parameters,
    tokens: ArrayLike,
    targets: ArrayLike,
    state: forward.State | None = None,
    *,
    dtype: DTypeLike = jnp.bfloat16,
    **options: Unpack[forward.Options],
) -> jax.Array:
    """The mean cross-entropy of `targets` [..., T] after `tokens` [..., T], in nats. The options are `apply`'s.

    Negative targets, masked tokens and those past the last of `cu_seqlens` do not count. If none does, the loss is 0.

    >>> text = jnp.array([[1, 2, 3, 4]])
    >>> value, gradients = jax.value_and_grad(models.loss)(parameters, text[:, :-1], text[:, 1:])
    """
    settings, p, ids, state, packing = forward.checked(NAME, parameters, tokens, state, dtype, options)
    wanted = checks.array(NAME, "targets", np.asarray(targets) if isinstance(targets, list) else targets, "int")
    if wanted.shape != ids.shape:
        raise ValueError(f"{NAME}: targets must have the shape of tokens, {ids.shape}, got {wanted.shape}.")
    forward.check_vocabulary(NAME, "targets", jnp.maximum(wanted, 0), len(p["head.weight"]), packing)
    return _loss(settings, p, ids, state, packing, wanted)


@forward.program
def _loss(
    settings: stack.Settings,
    p: Parameters,
    tokens: jax.Array,
    state: forward.State | None,
    packing: forward.Packing,
    targets: jax.Array,
) -> jax.Array:
    x, _ = forward.hidden(settings, p, tokens, state, packing)
    x = parts.widened(x, {"implementation": settings.implementation})  # the head's gradient sums over many tokens
    counts = placed(forward.counted(NAME, packing, tokens.shape), *spec(tokens))
    targets = jnp.where(counts, placed(targets, *spec(tokens)).astype(jnp.int32), -1)
    head = placed(p["head.weight"].astype(x.dtype), forward.vocabulary_axes(p, x))
    total = _total(*sharding.vary_like((*_pieces(x, targets, len(head)), head), (x, targets, head)))
    count = sharding.vary_like((targets >= 0).sum(dtype=total.dtype), total)
    if settings.time_axis_name is not None:
        total, count = jax.lax.psum((total, count), settings.time_axis_name)
    return total / jnp.maximum(count, 1)


def _pieces(x: jax.Array, targets: jax.Array, vocabulary: int) -> tuple[jax.Array, ...]:
    """Both cut along time, which leaves the rows sharded as they are, with the pieces on a new first axis."""
    *lead, T = targets.shape
    devices = sharding.devices(jax.sharding.get_abstract_mesh(), tuple(jax.tree.leaves(spec(targets))))
    count = max(1, min(math.ceil(targets.size * vocabulary / devices / LOGITS_IN_A_PIECE), MOST_PIECES, T))
    length, time = -(-T // count), len(lead)

    def cut(y: jax.Array, padding: int) -> jax.Array:
        widths = [(0, (count * length - T) * (axis == time)) for axis in range(y.ndim)]
        y = jnp.pad(y, widths, constant_values=padding)
        return jnp.moveaxis(y.reshape(*lead, count, length, *y.shape[time + 1 :]), time, 0)

    return cut(x, 0), cut(targets, -1)


def _piece(x: jax.Array, targets: jax.Array, head: jax.Array) -> jax.Array:
    logits = precise(parts.project(x, head, spec(head)[0]))
    is_target = jax.lax.broadcast_to_rank(jnp.arange(len(head), dtype=jnp.int32), logits.ndim) == targets[..., None]
    # XLA fuses this product. For a gather or a `where`, it would hold float32 zeros as large as the logits.
    chosen = (placed(is_target, *spec(logits)).astype(logits.dtype) * logits).sum(-1)
    losses = jnp.where(targets < len(head), jax.nn.logsumexp(logits, -1) - chosen, jnp.nan)
    return jnp.where(targets >= 0, losses, 0).sum()


@jax.custom_jvp
def _total(x: jax.Array, targets: jax.Array, head: jax.Array) -> jax.Array:
    return jax.lax.map(lambda piece: _piece(piece[0], piece[1], head), (x, targets)).sum()


def _total_and_tangent(primals: tuple[jax.Array, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, Any]:
    """Takes each piece's gradients while its logits are there, so that they need not be computed again."""
    (x, targets, head), frozen = primals, isinstance(tangents[2], SymbolicZero)

    def step(dhead: jax.Array | None, piece: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        value, (dx, *more) = jax.value_and_grad(_piece, (0,) if frozen else (0, 2))(*piece, head)
        return None if dhead is None else dhead + precise(more[0]), (value, dx)

    dhead, (values, dx) = jax.lax.scan(step, None if frozen else precise(jnp.zeros_like(head)), (x, targets))
    pairs: Any = (dx, tangents[0]), (dhead, tangents[2])
    return values.sum(), sum((precise(d) * precise(t)).sum() for d, t in pairs if not isinstance(t, SymbolicZero))


_total.defjvp(_total_and_tangent, symbolic_zeros=True)
