"""The RWKV6 block: a time mix and a channel mix, each after a layer norm and around a residual."""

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

NAME = "rwkv6 block"
MIXES = [f"att.time_maa_{name}" for name in "wkvrg"]
FFN_MIXES = ["ffn.time_maa_k", "ffn.time_maa_r"]
PROJECTIONS = ["att.receptance", "att.key", "att.value", "att.gate"]
HEADS = "att.time_faaaa"  # a parameter of the shape [H, N]
LARGEST_EXPONENT = 80.0  # the decay is 0 long before, and past 88 the gradient would be 0 * inf


def layout(layer: int) -> parameters.Layout:
    axes = {HEADS: "H N"} | parameters.norms_layout(layer)
    axes |= dict.fromkeys(["att.time_maa_x", *MIXES, "att.time_decay", *FFN_MIXES], "H*N")
    axes |= {f"att.{name}.weight": "H*N H*N" for name in ("receptance", "key", "value", "gate", "output")}
    axes |= {"att.time_maa_w2": "5 M H*N", "att.time_maa_w1": "H*N 5*M"}
    axes |= {"att.time_decay_w1": "H*N W", "att.time_decay_w2": "W H*N"}
    return axes | {"ffn.key.weight": "F H*N", "ffn.value.weight": "H*N F", "ffn.receptance.weight": "H*N H*N"}


def load(checkpoint: Mapping[str, Any], layer: int) -> Parameters:
    """One block's parameters: the entries under `blocks.{layer}.` in an official checkpoint, in their own dtypes.

    For example, `rwkv6.load(safetensors.numpy.load_file("model.safetensors"), layer=0)`.
    """
    return parameters.load(NAME, layout(layer), checkpoint, layer)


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

    `hidden` is the channel mix's width, and `ranks` has those of the low-rank pairs "mix" and "decay".

    >>> rwkv6.init(jax.random.key(0), width=64, layer=0, layers=2)["ffn.key.weight"].shape
    (224, 64)
    """
    parameters.check_sizes(NAME, width, head_size, layer, layers)
    ranks = parameters.ranks(NAME, ranks, {"mix": 32, "decay": 64})
    hidden = parameters.size(NAME, "hidden", max(32, int(3.5 * width) // 32 * 32) if hidden is None else hidden)
    keys, C = iter(jax.random.split(key, 7)), width
    depth, ramp = layer / max(layers - 1, 1), np.linspace(0, 1, C)
    place, height = np.arange(C) / C, 1 - layer / layers
    own = place**height  # the share of a token itself in its mix

    values = parameters.initial_norms(C, layer, layers)
    values |= dict.fromkeys(["att.time_maa_x", "att.time_maa_w", "att.time_maa_k"], 1 - own)
    values |= dict.fromkeys(FFN_MIXES, 1 - place ** (height**3))
    values |= dict.fromkeys(["att.time_maa_r", "att.time_maa_g"], 1 - own**0.5)
    for name, gain in {"receptance": 1, "key": 0.1, "value": 1, "gate": 0.1}.items():
        values[f"att.{name}.weight"] = parameters.orthogonal(keys, gain, C, C)
    values |= {
        "att.time_maa_v": 1 - own - 0.3 * depth,
        "att.time_maa_w1": np.zeros((C, 5 * ranks["mix"])),
        "att.time_maa_w2": jax.random.uniform(next(keys), (5, ranks["mix"], C), minval=-0.01, maxval=0.01),
        "att.time_decay": -6 + 5 * ramp ** (0.7 + 1.3 * depth),
        "att.time_decay_w1": np.zeros((C, ranks["decay"])),
        "att.time_decay_w2": jax.random.uniform(next(keys), (ranks["decay"], C), minval=-0.01, maxval=0.01),
        "att.time_faaaa": (depth * (1 - ramp) + np.resize([0, 0.1, -0.1], C)).reshape(-1, head_size),
        "att.output.weight": np.zeros((C, C)),
        "ffn.key.weight": parameters.orthogonal(keys, 1, hidden, C),
        "ffn.value.weight": np.zeros((C, hidden)),
        "ffn.receptance.weight": np.zeros((C, C)),
    }
    return {name: jnp.asarray(values[name], jnp.float32) for name in layout(layer)}


def block(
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
    """x [..., T, C] after the block with parameters `p`, and the state for the next call.

    `resets` (bool) or `segment_ids` (int) mark documents, and `mask` (bool) the tokens that count. All are [..., T].
    `cu_seqlens` [..., N + 1] gives N documents' borders instead, and each its own state.
    `time_axis_name` is the axis of a `shard_map` that splits T, and `implementation` names a back end.

    >>> p, x = rwkv6.init(jax.random.key(0), width=64, layer=0, layers=2), jnp.ones((2, 3, 64))
    >>> rwkv6.block(p, x)[1].recurrence.shape
    (2, 1, 64, 64)
    """
    options = call.Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)
    return _run(_block, p, x, state, options)


def time_mix(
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
    """The first half of `block`, with its norm and residual. It reads no `ln2.*` or `ffn.*`, and fills no `ffn_token`.

    >>> p = rwkv6.init(jax.random.key(0), width=64, layer=0, layers=2, ranks={"mix": 8})
    >>> x, state = rwkv6.time_mix(p, jnp.ones((2, 3, 64)))
    """
    options = call.Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)
    return _run(_time_mix, p, x, state, options)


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

    >>> p = rwkv6.init(jax.random.key(0), width=64, layer=0, layers=2, hidden=96)
    >>> rwkv6.channel_mix(p, jnp.ones((2, 3, 64)))[1].ffn_token.shape
    (2, 64)
    """
    options = call.Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)
    return call.run(call.Block(NAME, _channel_mix, State, len(p["ln2.weight"])), p, x, state, options)


def _run(formulas: Any, p: Parameters, x: jax.Array, state: State | None, options: call.Options) -> Any:
    H, N = p[HEADS].shape
    return call.run(call.Block(NAME, formulas, State, H * N, H, N, N), p, x, state, options)


def _block(p: Parameters, x: jax.Array, state: State, H: int, options: dict[str, Any]) -> tuple[jax.Array, State]:
    x, half = _time_mix(p, x, state, H, options)
    x, rest = _channel_mix(p, x, state, H, options)
    return x, half._replace(ffn_token=rest.ffn_token)


def _channel_mix(p: Parameters, x: jax.Array, state: State, _: int, options: dict[str, Any]) -> tuple[jax.Array, State]:
    x, (xk, xr), token = parts.shift(p, "ln2", FFN_MIXES, x, state.ffn_token, options)
    change = parts.feed_forward(p, xk, options)
    x += (jax.nn.sigmoid(linear(p, "ffn.receptance", xr).astype(change.dtype)) * change).astype(x.dtype)
    return x, State(ffn_token=token)


def _time_mix(p: Parameters, x: jax.Array, state: State, H: int, options: dict[str, Any]) -> tuple[jax.Array, State]:
    x = parts.layer_norm(p, "ln0", x, options)[0] if "ln0.weight" in p else x
    x, residual = parts.layer_norm(p, "ln1", x, options)
    # Each token decides its own five mixes, so the shift gives only the token before it, and what they are read from.
    weights = precise(jnp.stack([jnp.ones_like(p["att.time_maa_x"]), p["att.time_maa_x"]]))
    (previous, source), token = jaxlin.token_shift_mix(x, weights, initial_state=state.att_token, **options)
    hidden = jnp.split(jnp.tanh(times(source, p["att.time_maa_w1"])), len(MIXES), -1)
    xw, xk, xv, xr, xg = (
        _mixed(x, previous, p[name], times(hidden[n], p["att.time_maa_w2"][n])) for n, name in enumerate(MIXES)
    )

    axes, u = parts.split(p, x, H, PROJECTIONS, "att.output"), p["att.time_faaaa"]
    z = precise(times(jnp.tanh(times(xw, p["att.time_decay_w1"])), p["att.time_decay_w2"], axes))
    log_w = -jnp.exp(jnp.minimum(beside(z, p["att.time_decay"]) + z, LARGEST_EXPONENT))
    r, k, v, g = (linear(p, name, y, axes) for name, y in zip(PROJECTIONS, (xr, xk, xv, xg), strict=True))
    r, k, v = (heads(widened(y, options), H) for y in (r, k, v))
    out, recurrence = jaxlin.rwkv6(r, k, v, log_w=heads(log_w, H), u=u, initial_state=state.recurrence, **options)
    (y,), _ = fused("readout", p, ["att.ln_x.weight", "att.ln_x.bias"], (out, heads(jax.nn.silu(g), H)), options)
    return residual + linear(p, "att.output", channels(y).astype(x.dtype)), State(token, recurrence)


def _mixed(x: jax.Array, previous: jax.Array, mix: jax.Array, offset: jax.Array) -> jax.Array:
    offset = offset if mix.dtype == x.dtype else precise(offset)
    return (beside(offset, x) + beside(offset, previous - x) * (beside(offset, mix) + offset)).astype(x.dtype)
