"""The token-shift op."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlin import device, documents, sharding, time_axis
from jaxlin.ops import backends, checks, options
from jaxlin.packing import pack
from jaxlin.sharding import vary_like

OP = "token_shift_mix"


def token_shift_mix(
    x: ArrayLike,
    mix: ArrayLike,
    *,
    delta: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_segment_id: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    time_axis_name: str | None = None,
    implementation: options.Implementation | None = None,
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """RWKV's token shift: M mixtures of each token with the one before it.

    `x` and `delta` are [..., T, C], and `mix` is [M, C]. It returns the M arrays `x + delta * mix[m]` in x's dtype, and
    the state: the last unmasked token, [..., C] in float32. By default `delta` is the previous token minus x. Before
    the first token stands `initial_state`, and before a document's first, zeros.

    `initial_state` is zeros by default. `resets` (bool) or `segment_ids` (int) mark documents, and `mask` (bool) the
    tokens that count; all are [..., T]. `initial_segment_id` [...] is the id of the last token that the state saw.
    `cu_seqlens` [..., N + 1] gives N documents' borders instead, and each its own state: states gain an axis N.
    `time_axis_name` is the axis of a `shard_map` that splits T, and `implementation` names a back end.

    >>> (previous,), last = jaxlin.token_shift_mix(jnp.array([[1.0], [2.0], [3.0]]), jnp.ones((1, 1)))
    >>> previous.ravel().tolist(), last.tolist()
    ([0.0, 1.0, 2.0], [3.0])
    """
    x, mix = checks.array(OP, "x", x, "float"), checks.array(OP, "mix", mix, "float")
    if x.ndim < 2:
        raise ValueError(f"{OP}: x must have shape [..., T, C], got {x.shape}. Use x[None] for one token.")
    if mix.shape[1:] != x.shape[-1:] or len(mix) == 0:
        raise ValueError(
            f"{OP}: mix must have shape [M, C] = (M >= 1, {x.shape[-1]}), got {mix.shape}. Stack the rows."
        )
    arrays = {"x": x}
    if delta is not None:
        arrays["delta"] = delta = checks.array(OP, "delta", delta, "float")
        if delta.shape != x.shape:
            raise ValueError(f"{OP}: delta must have x's shape {x.shape}, got {delta.shape}. It does not broadcast.")
    too_large = f"T < {options.MAX_T}, got {x.shape[-2]}" if x.shape[-2] >= options.MAX_T else None
    implementation = options.implementation(OP, implementation, arrays, too_large)
    common = options.given(OP, initial_state, resets, segment_ids, mask, initial_segment_id, cu_seqlens)
    options.check_borders(OP, cu_seqlens, x.shape[-2], time_axis_name)
    return _run(arrays, mix, common, options.target(OP, implementation, time_axis_name))


@functools.partial(jax.jit, static_argnames="target")
def _run(
    sequences: dict[str, jax.Array], mix: jax.Array, common: dict[str, jax.Array], target: device.Target
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    common = options.broadcast(OP, common, sequences["x"].shape[:-1], C=mix.shape[1])
    axes = "...TH", "MH", options.axes(common, "H")  # channels are split as heads are
    results = "...TH", options.state_axes(common, "H")
    return sharding.on_shards(_locally, target, axes, results, sequences, mix, common)()


def _locally(
    target: device.Target, sequences: dict[str, jax.Array], mix: jax.Array, common: dict[str, jax.Array]
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    x, dtype, axis = sequences["x"], options.state_dtype(sequences.values()), target.time_axis_name
    packing = pack(documents.masked(common, x.shape[-2]), axis)
    state = common.get("initial_state", jnp.zeros((*options.state_lead(common, x.shape[:-1]), x.shape[-1]))).astype(
        dtype
    )
    if x.size == 0:
        return (x,) * len(mix), state
    if axis is not None:
        state = time_axis.token_before(x, common.get("mask"), state, axis)
    timed = {name: y[..., None, :] for name, y in sequences.items()}  # the back ends see the channels as one head
    operands = timed, {"mix": jax.lax.broadcast(mix.astype(dtype), x.shape[:-2])}, state, packing
    (timed, others, state, packing), backend = vary_like(operands, (operands, common)), backends.token_shift_mix(target)
    mixed, state = documents.shift(backend, "initial_state" in common, timed | others, state, packing)
    mixed, state = backends.savable(target, (tuple(y[..., 0, :].astype(x.dtype) for y in mixed), state))
    return mixed, state if axis is None else time_axis.from_last_device(state, axis)
