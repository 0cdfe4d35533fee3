"""What the blocks share. Each part computes in its input's dtype, but normalises in float32."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxlin
from jaxlin.layers import placement
from jaxlin.layers.placement import Axes, placed, spec, wanted
from jaxlin.ops.options import IN_JAX, state_dtype
from jaxlin.ops.tokenwise import tokenwise
from jaxlin.xla.formulas import Arrays

type Parameters = dict[str, jax.Array]


class State(NamedTuple):
    """What an RWKV block carries from one call to the next, in float32. None stands for zeros."""

    att_token: jax.Array | None = None  # [..., C]
    recurrence: jax.Array | None = None  # [..., H, K, V]
    ffn_token: jax.Array | None = None  # [..., C]

    @staticmethod
    def zeros(*lead: int, width: int, head_size: int = 64) -> "State":
        """The empty state as arrays, for the carry of a `lax.scan`."""
        token, heads = (*lead, width), (*lead, width // head_size, head_size, head_size)
        return State(*(jnp.zeros(shape, jnp.float32) for shape in (token, heads, token)))

    @property
    def segment_id(self) -> jax.Array | None:
        """int [...]: the id of the last token that this state saw, if a call gave `segment_ids`."""
        return None

    def with_segment_id(self, segment_id: ArrayLike | None) -> "State":
        """This state with that id, or without one."""
        return State(*self[:3]) if segment_id is None else SegmentState(*self[:3], segment_id)  # type: ignore[call-arg]


# A class of its own, since Flax and Orbax refuse stored states that lack a field of their class, even one that is None.
class SegmentState(collections.namedtuple("SegmentState", [*State._fields, "segment_id"]), State):  # type: ignore[misc]
    """A `State` with its `segment_id` as a further field."""

    __slots__ = ()


def split(p: Parameters, x: jax.Array, pieces: int, into: list[str], back: str) -> Axes:
    """The mesh axes that split the channels between the projections `into` them and the one `back`."""
    return placement.split(x, pieces, *(spec(p[f"{name}.weight"])[0] for name in into), spec(p[f"{back}.weight"])[1])


def linear(p: Parameters, name: str, x: jax.Array, axes: Axes = None) -> jax.Array:
    """The weight is [out, in], as PyTorch keeps it. A LoRA pair is applied beside it, and never multiplied out."""
    y = project(x, p[f"{name}.weight"], axes)
    return y + project(project(x, p[f"{name}.lora_a"]), p[f"{name}.lora_b"], axes) if f"{name}.lora_a" in p else y


def project(x: jax.Array, weight: jax.Array, axes: Axes = None) -> jax.Array:
    """`times` for a weight [out, in]. With a transpose here, XLA would transpose its gradient and its moments too."""
    *tokens, inner = spec(x)
    weight = placed(weight.astype(x.dtype), axes, inner)
    return jnp.tensordot(x, weight, (-1, -1), out_sharding=wanted(*tokens, axes))


def times(x: jax.Array, matrix: jax.Array, axes: Axes = None) -> jax.Array:
    """The product, with its channels split over `axes`. The matrix goes to where x is, never the other way."""
    *tokens, inner = spec(x)
    return jnp.matmul(x, placed(matrix.astype(x.dtype), inner, axes), out_sharding=wanted(*tokens, axes))


def heads(x: jax.Array, H: int) -> jax.Array:
    return jnp.reshape(x, (*x.shape[:-1], H, x.shape[-1] // H), out_sharding=wanted(*spec(x), None))


def channels(x: jax.Array) -> jax.Array:
    return jnp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]), out_sharding=wanted(*spec(x)[:-1]))


def precise(x: jax.Array) -> jax.Array:
    """x in float32, unless it is in float64."""
    return x.astype(state_dtype([x]))


def widened(x: jax.Array, options: dict[str, Any]) -> jax.Array:
    """x in a dtype that holds products of activations. Those pass float16's range, though a norm would bring them back.

    The kernels multiply float16 as bfloat16 anyway, and the other implementations as float32.
    """
    if x.dtype != jnp.float16:
        return x
    in_jax = (options.get("implementation") or jaxlin.default_implementation()) in IN_JAX
    return x.astype(jnp.float32 if in_jax else jnp.bfloat16)


def beside(x: jax.Array, y: ArrayLike) -> jax.Array:
    """y with x's dtype and rank, which JAX's strict settings do not promote to."""
    return jax.lax.broadcast_to_rank(jnp.asarray(y, x.dtype), x.ndim)


def fused(formula: str, p: Parameters, names: list[str], arrays: Arrays, options: dict[str, Any]) -> Any:
    """A formula of these arrays [..., T, H, N] and parameters. It returns its results, and the first array."""
    weights = tuple(p[name].reshape(arrays[0].shape[-2:]) for name in names)
    return tokenwise(formula, arrays, weights, options.get("implementation"))


def layer_norm(p: Parameters, name: str, x: jax.Array, options: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    """The normalised x, and x itself for the residual."""
    (y,), x = fused("layer_norm", p, [f"{name}.weight", f"{name}.bias"], (heads(x, 1),), options)
    return channels(y), channels(x)


def shift(
    p: Parameters, norm: str, names: list[str], x: jax.Array, token: jax.Array | None, options: dict[str, Any]
) -> Any:
    """x, its norm mixed with the token before by each of these parameters, and the last token."""
    y, x = layer_norm(p, norm, x, options)
    return x, *jaxlin.token_shift_mix(
        y, jnp.stack([precise(p[name]) for name in names]), initial_state=token, **options
    )


def feed_forward(p: Parameters, x: jax.Array, options: dict[str, Any]) -> jax.Array:
    """RWKV's two projections around a squared ReLU. The result is `widened`."""
    hidden = linear(p, "ffn.key", x, split(p, x, len(p["ffn.key.weight"]), ["ffn.key"], "ffn.value"))
    return linear(p, "ffn.value", _squared_relu(widened(hidden, options)))


@jax.custom_jvp
def _squared_relu(x: jax.Array) -> jax.Array:
    return jax.nn.relu(x) ** 2


@_squared_relu.defjvp
def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The slope comes from the result, which the next product keeps anyway. So x need not be kept."""
    y = _squared_relu(*primals)
    return y, jnp.where(y > 0, 2 * jnp.sqrt(jnp.where(y > 0, y, 1)), 0) * tangents[0]
