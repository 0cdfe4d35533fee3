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
from jaxlin.layers.parts import Parameters, State, beside, channels, fused, heads, linear, precise, times, widened
from jaxlin.layers.placement import placed, spec
from jaxlin.ops import checks

NAME = "rwkv7 block"
# The powers that shape each mix at first.
MIXES = {"att.x_r": 0.2, "att.x_w": 0.9, "att.x_k": 0.7, "att.x_v": 0.7, "att.x_a": 0.9, "att.x_g": 0.2}
PROJECTIONS = ["att.receptance", "att.key", "att.value"]
VALUE_RESIDUAL = ("att.v0", "att.v1", "att.v2")  # the first block has none, though checkpoints may hold them
FASTEST_DECAY = np.exp(-0.5).item()


def layout(layer: int) -> parameters.Layout:
    axes = {"att.r_k": "H N"} | parameters.norms_layout(layer)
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


def init(key: jax.Array, width: int, layer: int, layers: int, head_size: int = 64) -> Parameters:
    """Fresh float32 parameters for block `layer` of `layers`, as RWKV-LM's training starts from.

    >>> rwkv7.init(jax.random.key(0), width=64, layer=0, layers=2)["ffn.key.weight"].shape
    (256, 64)
    """
    parameters.check_sizes(NAME, width, head_size, layer, layers)
    keys, C = iter(jax.random.split(key, 8)), width
    depth, height = layer / max(layers - 1, 1), 1 - layer / layers
    place, ramp = np.arange(C) / C, np.linspace(0, 1, C)
    in_head = np.tile(np.linspace(-1, 1, head_size), C // head_size)
    zigzag = in_head * np.abs(in_head)

    values = parameters.initial_norms(C, layer, layers)
    values |= {name: 1 - place ** (power * height) for name, power in MIXES.items()}
    for name, factor in {"w": 2.5, "a": 2.5, "v": 1.7, "g": 5}.items():
        rank = 32 * max(1, round(factor * C**0.5 / 32))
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
        "ffn.key.weight": parameters.orthogonal(keys, 1, 4 * C, C),
        "ffn.value.weight": np.zeros((C, 4 * C)),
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
    if (v_first is None) == ("att.v0" in p):
        wanted = "the first block's v_first" if v_first is None else "no v_first, being the first"
        raise ValueError(
            f"{NAME}: this block takes {wanted}. Pass each block the v_first that the one before returned."
        )
    if v_first is not None and (v_first := checks.array(NAME, "v_first", v_first, "float")).shape != np.shape(x):
        raise ValueError(
            f"{NAME}: v_first must have x's shape {np.shape(x)}, got {v_first.shape}. It is of the same tokens."
        )
    (H, N), options = (
        p["att.r_k"].shape,
        call.Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation),
    )
    return call.run(call.Block(NAME, _formulas, State, H * N, H, N, N), p, x, state, options, v_first)


def _formulas(
    p: Parameters, x: jax.Array, state: State, H: int, options: dict[str, Any], v_first: jax.Array | None
) -> tuple[jax.Array, jax.Array, State]:
    x = parts.layer_norm(p, "ln0", x, options)[0] if "ln0.weight" in p else x
    x, mixed, att_token = parts.shift(p, "ln1", list(MIXES), x, state.att_token, options)
    change, v_first, recurrence = _time_mix(p, mixed, v_first, state.recurrence, H, options)
    x += change.astype(x.dtype)
    x, (xk,), ffn_token = parts.shift(p, "ln2", ["ffn.x_k"], x, state.ffn_token, options)
    x += parts.feed_forward(p, xk, options).astype(x.dtype)
    return x, v_first, State(att_token, recurrence, ffn_token)


def _time_mix(
    p: Parameters,
    mixed: tuple[jax.Array, ...],
    v_first: jax.Array | None,
    state: jax.Array | None,
    H: int,
    options: dict[str, Any],
) -> tuple[jax.Array, jax.Array, jax.Array]:
    (xr, xw, xk, xv, xa, xg), dtype = mixed, mixed[0].dtype
    axes = parts.split(p, xr, H, PROJECTIONS, "att.output")

    r, k, v = (linear(p, name, y, axes) for name, y in zip(PROJECTIONS, (xr, xk, xv), strict=True))
    zw = precise(times(jnp.tanh(times(xw, p["att.w1"])), p["att.w2"], axes))
    za = times(times(xa, p["att.a1"]), p["att.a2"], axes)
    g = times(jax.nn.sigmoid(times(xg, p["att.g1"])), p["att.g2"], axes)
    log_w = -FASTEST_DECAY * jax.nn.sigmoid(beside(zw, p["att.w0"]) + zw)
    log_w = log_w if dtype == jnp.float16 else log_w.astype(dtype)  # float16 lacks the range for slow decays
    if v_first is None:  # v is mixed with itself, so any gate will do
        v_first, zv, v0 = v, za, "att.a0"
    else:
        zv, v0 = times(times(xv, p["att.v1"]), p["att.v2"], axes), "att.v0"

    # The formulas' results take r's dtype, and so does all from here to the residual.
    arrays = tuple(heads(y, H) for y in (widened(r, options), k, v, placed(v_first, *spec(v)), za, zv))
    (k, v, a, b, bonus), r = fused("operands", p, ["att.a0", v0, "att.k_k", "att.k_a", "att.r_k"], arrays, options)
    out, state = jaxlin.rwkv7(r, k, v, log_w=heads(log_w, H), a=a, b=b, initial_state=state, **options)
    (y,), _ = fused("readout", p, ["att.ln_x.weight", "att.ln_x.bias"], (out, heads(g, H), bonus), options)
    return linear(p, "att.output", channels(y)), v_first, state
