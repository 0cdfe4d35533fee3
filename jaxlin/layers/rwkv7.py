"""The RWKV7 block: a time mix and a channel mix, each after a layer norm and around a residual."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxlin
from jaxlin import Implementation
from jaxlin.layers import call, parameters, parts
from jaxlin.layers.parts import Parameters, State, channels, fused, heads, linear, times, widened
from jaxlin.layers.placement import placed, spec
from jaxlin.ops import checks

NAME = "rwkv7 block"
# The powers that shape each mix at first.
MIXES = {"att.x_r": 0.2, "att.x_w": 0.9, "att.x_k": 0.7, "att.x_v": 0.7, "att.x_a": 0.9, "att.x_g": 0.2}
PROJECTIONS = ["att.receptance", "att.key", "att.value"]
VALUE_RESIDUAL = ("att.v0", "att.v1", "att.v2")  # the first block has none, though checkpoints may hold them
IS_FIRST = "att.is_first"  # 1 or 0, in blocks stacked for a scan, where the first must look like the others
HEADS = "att.r_k"  # a parameter of the shape [H, N]


def layout(layer: int) -> parameters.Layout:
    axes = {HEADS: "H N"} | parameters.norms_layout(layer)
    axes |= dict.fromkeys([*MIXES, "att.w0", "att.a0", "att.v0", "att.k_k", "att.k_a", "ffn.x_k"], "H*N")
    axes |= {f"att.{name}.weight": "H*N H*N" for name in ("receptance", "key", "value", "output")}
    for name in "wavg":
        axes |= {f"att.{name}1": f"H*N {name.upper()}", f"att.{name}2": f"{name.upper()} H*N"}
    axes |= {"ffn.key.weight": "F H*N", "ffn.value.weight": "H*N F"}
    return {name: each for name, each in axes.items() if layer or name not in VALUE_RESIDUAL}


def load(checkpoint: Mapping[str, Any], layer: int) -> Parameters:
    """One block's parameters: the entries under `blocks.{layer}.` in an official checkpoint, in their own dtypes.

    For example, `rwkv7.load(safetensors.numpy.load_file("model.safetensors"), layer=0)`.
    """
    return parameters.load(NAME, layout(layer), checkpoint, layer, VALUE_RESIDUAL)


def init(
    key: jax.Array,
    width: int,
    layer: int,
    layers: int,
    head_size: int = 64,
    *,
    hidden: int | None = None,
    ranks: Mapping[str, int] | None = None,
) -> Parameters:
    """Fresh float32 parameters for block `layer` of `layers`, as RWKV-LM's training starts from.

    `hidden` is the channel mix's width, and `ranks` has those of the low-rank pairs "w", "a", "v" and "g".

    >>> rwkv7.init(jax.random.key(0), width=64, layer=0, layers=2)["ffn.key.weight"].shape
    (256, 64)
    """
    parameters.check_sizes(NAME, width, head_size, layer, layers)
    factors = {"w": 2.5, "a": 2.5, "v": 1.7, "g": 5}
    ranks = parameters.ranks(
        NAME, ranks, {name: 32 * max(1, round(x * width**0.5 / 32)) for name, x in factors.items()}
    )
    hidden = parameters.size(NAME, "hidden", 4 * width if hidden is None else hidden)
    keys, C = iter(jax.random.split(key, 8)), width
    depth, height = layer / max(layers - 1, 1), 1 - layer / layers
    place, ramp = np.arange(C) / C, np.linspace(0, 1, C)
    in_head = np.tile(np.linspace(-1, 1, head_size), C // head_size)
    zigzag = in_head * np.abs(in_head)

    values = parameters.initial_norms(C, layer, layers)
    values |= {name: 1 - place ** (power * height) for name, power in MIXES.items()}
    for name, rank in ranks.items():
        values[f"att.{name}1"] = np.zeros((C, rank))
        values[f"att.{name}2"] = parameters.orthogonal(keys, 0.1 * max(1, rank / C) ** 0.5, rank, C)
    values |= {
        "att.w0": -5.5 + 6 * ramp ** (1 + depth**0.3) + 2.5 * zigzag,
        "att.a0": -0.39 + 0.4 * ramp + 0.3 * zigzag,
        "att.v0": 0.93 - 0.4 * ramp,
        "att.k_k": 0.76 - 0.1 * ramp,
        "att.k_a": np.full(C, 1.02),
        "att.r_k": np.full((C // head_size, head_size), -0.04),
        "att.receptance.weight": parameters.orthogonal(keys, 1, C, C),
        "att.key.weight": parameters.orthogonal(keys, 0.1, C, C),
        "att.value.weight": parameters.orthogonal(keys, 1, C, C),
        "att.output.weight": np.zeros((C, C)),
        "ffn.x_k": 1 - place ** (height**4),
        "ffn.key.weight": parameters.orthogonal(keys, 1, hidden, C),
        "ffn.value.weight": np.zeros((C, hidden)),
    }
    return {name: jnp.asarray(values[name], jnp.float32) for name in layout(layer)}


def block(
    p: Parameters,
    x: jax.Array,
    v_first: jax.Array | None = None,
    state: State | None = None,
    *,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array, State]:
    """x [..., T, C] after the block with parameters `p`, the first block's values for the next one, and the state.

    `resets` (bool) or `segment_ids` (int) mark documents, and `mask` (bool) the tokens that count. All are [..., T].
    `cu_seqlens` [..., N + 1] gives N documents' borders instead, and each its own state.
    `time_axis_name` is the axis of a `shard_map` that splits T, and `implementation` names a back end.

    >>> p, x = rwkv7.init(jax.random.key(0), width=64, layer=0, layers=2), jnp.ones((2, 3, 64))
    >>> x, v_first, state = rwkv7.block(p, x)
    >>> state.recurrence.shape
    (2, 1, 64, 64)
    """
    options = call.Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)
    return _run(_block, p, x, v_first, state, options)


def time_mix(
    p: Parameters,
    x: jax.Array,
    v_first: jax.Array | None = None,
    state: State | None = None,
    *,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array, State]:
    """The first half of `block`, with its norm and residual. It reads no `ln2.*` or `ffn.*`, and fills no `ffn_token`.

    >>> p = rwkv7.init(jax.random.key(0), width=64, layer=0, layers=2, ranks={"w": 8})
    >>> x, v_first, state = rwkv7.time_mix(p, jnp.ones((2, 3, 64)))
    """
    options = call.Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)
    return _run(_time_mix, p, x, v_first, state, options)


def channel_mix(
    p: Parameters,
    x: jax.Array,
    state: State | None = None,
    *,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, State]:
    """The second half of `block`, with its norm and residual. It reads `ln2.*` and `ffn.*`, and fills `ffn_token`.

    >>> p = rwkv7.init(jax.random.key(0), width=64, layer=0, layers=2, hidden=96)
    >>> rwkv7.channel_mix(p, jnp.ones((2, 3, 64)))[1].ffn_token.shape
    (2, 64)
    """
    options = call.Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)
    return call.run(call.Block(NAME, _channel_mix, State, len(p["ln2.weight"])), p, x, state, options)


def _run(formulas: Any, p: Parameters, x: jax.Array, v_first: jax.Array | None, state: Any, options: Any) -> Any:
    if (v_first is None) == ("att.v0" in p):
        wanted = "the first block's v_first" if v_first is None else "no v_first, being the first"
        raise ValueError(
            f"{NAME}: this block takes {wanted}. Pass each block the v_first that the one before returned."
        )
    if v_first is not None and (v_first := checks.array(NAME, "v_first", v_first, "float")).shape != np.shape(x):
        raise ValueError(
            f"{NAME}: v_first must have x's shape {np.shape(x)}, got {v_first.shape}. It is of the same tokens."
        )
    H, N = p[HEADS].shape
    return call.run(call.Block(NAME, formulas, State, H * N, H, N, N), p, x, state, options, v_first)


def _block(
    p: Parameters, x: jax.Array, state: State, H: int, options: dict[str, Any], v_first: jax.Array | None
) -> tuple[jax.Array, jax.Array, State]:
    x, v_first, half = _time_mix(p, x, state, H, options, v_first)
    x, rest = _channel_mix(p, x, state, H, options)
    return x, v_first, half._replace(ffn_token=rest.ffn_token)


def _channel_mix(p: Parameters, x: jax.Array, state: State, _: int, options: dict[str, Any]) -> tuple[jax.Array, State]:
    x, (xk,), token = parts.shift(p, "ln2", ["ffn.x_k"], x, state.ffn_token, options)
    return x + parts.feed_forward(p, xk, options).astype(x.dtype), State(ffn_token=token)


def _time_mix(
    p: Parameters, x: jax.Array, state: State, H: int, options: dict[str, Any], v_first: jax.Array | None
) -> tuple[jax.Array, jax.Array, State]:
    x = parts.layer_norm(p, "ln0", x, options)[0] if "ln0.weight" in p else x
    x, (xr, xw, xk, xv, xa, xg), token = parts.shift(p, "ln1", list(MIXES), x, state.att_token, options)
    dtype = x.dtype
    axes = parts.split(p, xr, H, PROJECTIONS, "att.output")

    r, k, v = (linear(p, name, y, axes) for name, y in zip(PROJECTIONS, (xr, xk, xv), strict=True))
    zw = times(jnp.tanh(times(xw, p["att.w1"])), p["att.w2"], axes)
    za = times(times(xa, p["att.a1"]), p["att.a2"], axes)
    if v_first is None:  # v is mixed with itself, so any gate will do
        v_first, zv, v0 = v, za, "att.a0"
    else:
        zv, v0 = times(times(xv, p["att.v1"]), p["att.v2"], axes), "att.v0"
        v_first = jnp.where(p[IS_FIRST] > 0, v, v_first) if IS_FIRST in p else v_first

    # The formulas' results take r's dtype, and so does all from here to the residual.
    arrays = tuple(heads(y, H) for y in (widened(r, options), k, v, placed(v_first, *spec(v)), za, zv, zw))
    names = ["att.a0", v0, "att.w0", "att.k_k", "att.k_a", "att.r_k"]
    (log_w, k, v, a, b, bonus), r = fused("operands", p, names, arrays, options)
    out, final = jaxlin.rwkv7(r, k, v, log_w=log_w, a=a, b=b, initial_state=state.recurrence, **options)

    @jax.checkpoint  # the gate is cheap to widen again, so the backward pass keeps only its narrow form
    def readout(p: Parameters, out: jax.Array, narrow: jax.Array, bonus: jax.Array) -> jax.Array:
        g = heads(times(narrow, p["att.g2"], axes), H)
        return fused("readout", p, ["att.ln_x.weight", "att.ln_x.bias"], (out, g, bonus), options)[0][0]

    y = readout(p, out, jax.nn.sigmoid(times(xg, p["att.g1"])), bonus)
    return x + linear(p, "att.output", channels(y)).astype(dtype), v_first, State(token, final)
