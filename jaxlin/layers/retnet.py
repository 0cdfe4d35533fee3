"""The RetNet block: multi-scale retention and a gated feed-forward network, each after an RMS norm."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxlin
from jaxlin import Implementation
from jaxlin.layers import call, parts
from jaxlin.layers.parts import Parameters, beside, channels, linear, precise, widened
from jaxlin.ops.positions import positions

NAME = "retnet block"
PROJECTIONS = [f"retention.{name}_proj" for name in "qkvg"]
EPSILON = 1e-6


class State(NamedTuple):
    """What a RetNet block carries from one call to the next. None stands for zeros."""

    position: jax.Array | None = None  # uint32 [...]: the tokens of the document so far
    recurrence: jax.Array | None = None  # float32 [..., H, K, V]

    @staticmethod
    def zeros(*lead: int, width: int, heads: int, value_width: int | None = None) -> "State":
        """The empty state as arrays, for the carry of a `lax.scan`."""
        shape = (*lead, heads, width // heads, (value_width or 2 * width) // heads)
        return State(jnp.zeros(lead, jnp.uint32), jnp.zeros(shape, jnp.float32))

    @property
    def segment_id(self) -> jax.Array | None:
        """int [...]: the id of the last token that this state saw, if a call gave `segment_ids`."""
        return None

    def with_segment_id(self, segment_id: ArrayLike | None) -> "State":
        """This state with that id, or without one."""
        return State(*self[:2]) if segment_id is None else SegmentState(*self[:2], segment_id)  # type: ignore[call-arg]


class SegmentState(collections.namedtuple("SegmentState", [*State._fields, "segment_id"]), State):  # type: ignore[misc]
    """A `State` with its `segment_id` as a further field. See `parts.SegmentState`."""

    __slots__ = ()


def init(key: jax.Array, width: int, value_width: int | None = None, hidden: int | None = None) -> Parameters:
    """Fresh float32 parameters, as torchscale draws them. `value_width` and `hidden` default to twice the width.

    >>> retnet.init(jax.random.key(0), width=16)["ffn.fc1.weight"].shape
    (32, 16)
    """
    C, V, F = width, value_width or 2 * width, hidden or 2 * width
    projections = {"q": (2**-2.5, C, C), "k": (2**-2.5, C, C), "v": (2**-2.5, V, C), "g": (2**-2.5, V, C)}
    bounds = {
        f"retention.{name}_proj": (gain * (6 / (rows + columns)) ** 0.5, (rows, columns))
        for name, (gain, rows, columns) in (projections | {"out": (1, C, V)}).items()
    }
    bounds |= {"ffn.fc1": (C**-0.5, (F, C)), "ffn.gate": (C**-0.5, (F, C)), "ffn.fc2": (F**-0.5, (C, F))}
    values = {
        name: jax.random.uniform(each, shape, jnp.float32, -bound, bound)
        for each, (name, (bound, shape)) in zip(jax.random.split(key, len(bounds)), bounds.items(), strict=True)
    }
    values |= {name: jnp.ones(C, jnp.float32) for name in ("retention_layer_norm", "final_layer_norm")}
    return {f"{name}.weight": x for name, x in values.items()}


def block(
    p: Parameters,
    x: jax.Array,
    state: State | None = None,
    *,
    heads: int,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, State]:
    """x [..., T, C] after the block with parameters `p` and so many heads, and the state for the next call.

    `resets` (bool) or `segment_ids` (int) mark documents, and `mask` (bool) the tokens that count. All are [..., T].
    `cu_seqlens` [..., N + 1] gives N documents' borders instead, and each its own state.
    `time_axis_name` is the axis of a `shard_map` that splits T, and `implementation` names a back end.

    >>> retnet.block(retnet.init(jax.random.key(0), width=16), jnp.ones((3, 16)), heads=2)[1].position
    Array(3, dtype=uint32)
    """
    options = call.Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)
    V, C = p["retention.v_proj.weight"].shape
    if heads < 1 or C % (2 * heads) or V % heads:
        raise ValueError(f"{NAME}: heads must divide half the width, {C / 2:g}, and the value width, {V}, got {heads}.")
    return call.run(call.Block(NAME, _formulas, State, C, heads, C // heads, V // heads), p, x, state, options)


def _formulas(p: Parameters, x: jax.Array, state: State, H: int, options: dict[str, Any]) -> tuple[jax.Array, State]:
    change, state = _retention(p, _norm(p, "retention_layer_norm", x), state, H, options)
    x += change
    y, into = _norm(p, "final_layer_norm", x), ["ffn.fc1", "ffn.gate"]
    axes = parts.split(p, y, len(p["ffn.fc1.weight"]), into, "ffn.fc2")
    hidden, gate = (widened(linear(p, name, y, axes), options) for name in into)
    return x + linear(p, "ffn.fc2", jax.nn.gelu(hidden, approximate=False) * gate).astype(x.dtype), state


def _retention(p: Parameters, x: jax.Array, state: State, H: int, options: dict[str, Any]) -> tuple[jax.Array, State]:
    counts, position = positions(NAME, x, state.position, **options)
    axes, log_gamma = parts.split(p, x, H, PROJECTIONS, "retention.out_proj"), jaxlin.retnet_log_gamma(H)
    q, k, v, g = (parts.heads(linear(p, name, x, axes), H) for name in PROJECTIONS)
    v = widened(v, options)
    q, k = (_rotated(y, counts).astype(v.dtype) for y in (q, k))
    out, recurrence = jaxlin.retention(q, k, v, log_gamma=log_gamma, initial_state=state.recurrence, **options)
    # RetNet divides the output by the root of its decays' sum. Under the norm, that only moves the epsilon.
    out, rates = precise(out), np.minimum(log_gamma, -1e-30)[:, None]
    tokens = jnp.maximum(counts, 1)[..., None, None].astype(out.dtype)
    decays = jnp.expm1(tokens * beside(out, rates)) / beside(out, np.expm1(rates))
    gated = _unit_rms(out, EPSILON * decays) * precise(jax.nn.silu(g))
    return linear(p, "retention.out_proj", channels(gated).astype(x.dtype)), State(position, recurrence)


def _rotated(x: jax.Array, counts: jax.Array) -> jax.Array:
    """Turn each pair of channels by its own angle for each token. Whole turns overflow, so none is lost to rounding."""
    steps = np.round(1e4 ** -np.linspace(0, 1, x.shape[-1] // 2) / (2 * np.pi) * 2**32).astype(np.uint32)
    even, odd = map(precise, jnp.unstack(parts.heads(x, len(steps)), axis=-1))
    before = (counts - 1)[..., None, None]
    angles = (before * beside(before, steps)).astype(even.dtype) * (2 * np.pi / 2**32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return channels(jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1))


def _unit_rms(x: jax.Array, epsilon: jax.Array | float) -> jax.Array:
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + epsilon)


def _norm(p: Parameters, name: str, x: jax.Array) -> jax.Array:
    y = _unit_rms(precise(x), EPSILON)
    return (y * beside(y, p[f"{name}.weight"])).astype(x.dtype)
