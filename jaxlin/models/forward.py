"""From tokens to logits: the checks, the embedding, the last norm and the head."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import jaxlin
from jaxlin import Implementation, documents, layers
from jaxlin.layers import parts
from jaxlin.layers.parts import Parameters
from jaxlin.layers.placement import Axes, explicit_mesh, placed, spec, split, wanted
from jaxlin.models import architecture, stack
from jaxlin.ops import checks
from jaxlin.ops import options as ops

type Packing = dict[str, jax.Array]


class State(NamedTuple):
    """What a model carries from one call to the next."""

    blocks: tuple[layers.State, ...]
    hidden: jax.Array | None = None  # float32 [..., C]: the head's input at the last token, which decides the next


class Options(TypedDict, total=False):
    """The keyword arguments that `apply`, `loss` and `initial_state` share."""

    resets: ArrayLike | None
    segment_ids: ArrayLike | None
    cu_seqlens: ArrayLike | None
    mask: ArrayLike | None
    time_axis_name: str | None
    implementation: Implementation | None
    scan_layers: bool
    remat: bool | Callable[..., bool]


def apply(
    parameters: Parameters,
    tokens: ArrayLike,
    state: State | None = None,
    *,
    dtype: DTypeLike = jnp.bfloat16,
    **options: Unpack[Options],
) -> tuple[jax.Array, State]:
    """The logits [..., T, vocabulary] for tokens [..., T], computed in `dtype`, and the state for the next call.

    `resets`, `segment_ids`, `cu_seqlens`, `mask`, `time_axis_name` and `implementation` are the blocks' options.
    `scan_layers=True` compiles one block for all. `remat` is True or a policy of `jax.checkpoint`, for each block.

    >>> logits, state = models.apply(parameters, jnp.array([[1, 2, 3]]))
    >>> logits.shape
    (1, 3, 256)
    """
    return _apply(*checked("models.apply", parameters, tokens, state, dtype, options))


def initial_state(parameters: Parameters, tokens: ArrayLike, **options: Unpack[Options]) -> State:
    """What `state=None` stands for, as arrays: zeros, and the tuned states where the model has them.

    It has the shapes and shardings that `apply` returns for such tokens and options, so it can be a `lax.scan`'s carry.

    >>> models.initial_state(parameters, jnp.array([[1, 2, 3]])).blocks[0].att_token.shape
    (1, 64)
    """
    arguments = checked("models.initial_state", parameters, tokens, None, jnp.float32, options)
    return _initial_state(*arguments)


def checked(
    subject: str, parameters: Parameters, tokens: ArrayLike, state: State | None, dtype: DTypeLike, options: Options
) -> tuple[stack.Settings, Parameters, jax.Array, State | None, Packing]:
    """The arguments of `hidden`. Values are checked where they are known while tracing."""
    model = architecture.of(subject, parameters)
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"{subject}: options must be among {list(Options.__annotations__)}, got {sorted(unknown)}.")
    if jnp.dtype(dtype).name not in ("bfloat16", "float16", "float32", "float64"):
        raise TypeError(f"{subject}: dtype must be bfloat16, float16 or float32, got {jnp.dtype(dtype)}.")
    if state is not None and not (isinstance(state, State) and len(state.blocks) == model.layers):
        got = f"one of {len(state.blocks)}" if isinstance(state, State) else type(state).__name__
        raise TypeError(f"{subject}: state must be a models.State of {model.layers} blocks, got {got}.")
    ids = checks.array(subject, "tokens", np.asarray(tokens) if isinstance(tokens, list) else tokens, "int")
    if ids.ndim == 0:
        raise ValueError(f"{subject}: tokens must have shape [..., T], got (). One token is T = 1.")

    get: Callable[..., Any] = options.get
    axis = get("time_axis_name")
    packing = ops.given(subject, None, get("resets"), get("segment_ids"), get("mask"), None, get("cu_seqlens"))
    ops.check_borders(subject, get("cu_seqlens"), ids.shape[-1], axis)
    if packing.keys() & {"resets", "segment_ids"} and any(x.endswith(architecture.TIME_STATE) for x in parameters):
        raise ValueError(
            f"{subject}: this model has a tuned time_state, but resets and segment_ids start documents from zero. "
            "Mark them with cu_seqlens, which starts each from the tuned state."
        )
    check_vocabulary(subject, "tokens", ids, len(parameters["emb.weight"]), packing)
    mesh = explicit_mesh((parameters, ids, state, packing))
    layering = get("scan_layers", False), get("remat", False)
    settings = stack.Settings(
        subject, model.kind, model.layers, jnp.dtype(dtype), mesh, axis, get("implementation"), *layering
    )
    return settings, dict(parameters), ids, state, packing


def counted(subject: str, packing: Packing, shape: tuple[int, ...]) -> jax.Array:
    """Which tokens are neither masked nor past the last document."""
    return jnp.broadcast_to(
        documents.masked(ops.broadcast(subject, packing, shape), shape[-1]).get("mask", True), shape
    )


def check_vocabulary(subject: str, name: str, ids: jax.Array, size: int, packing: Packing) -> None:
    """Traced ids that fail this give NaN."""
    if any(isinstance(x, jax.core.Tracer) or not x.is_fully_addressable for x in (ids, *packing.values())):
        return
    known = np.asarray(ids, np.int64)
    if (beyond := (known < 0) | (known >= size)).any():
        with jax.ensure_compile_time_eval():
            beyond &= np.asarray(counted(subject, packing, ids.shape))
        if beyond.any():
            raise ValueError(
                f"{subject}: {name} must be from 0 to {size - 1}, got {known[beyond][0]}. Check the tokenizer."
            )


def program(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `Settings` and arrays, compiled, and run on the mesh of its arrays even without `jax.set_mesh`."""

    @functools.wraps(function)
    def on_mesh(settings: stack.Settings, *arrays: Any) -> Any:
        with jax.sharding.use_abstract_mesh(settings.mesh or jax.sharding.get_abstract_mesh()):
            return function(settings, *arrays)

    return jax.jit(on_mesh, static_argnums=0)


def hidden(
    settings: stack.Settings,
    p: Parameters,
    tokens: jax.Array,
    state: State | None,
    packing: Packing,
    run: Callable[..., Any] = stack.run,
) -> tuple[jax.Array, State]:
    """The head's input [..., T, C], and the state."""
    state = _starting(settings, p) if state is None else state
    rows = p["emb.weight"].at[tokens.astype(jnp.int32)]
    x = rows.get(mode="fill", wrap_negative_indices=False, out_sharding=wanted(*spec(tokens), None))
    if "mask" in packing or "cu_seqlens" in packing:  # padding may be any id
        x = jnp.where(placed(counted(settings.subject, packing, tokens.shape), *spec(tokens))[..., None], x, 0)
    x, blocks = run(settings, p, x.astype(settings.dtype), state.blocks, packing)
    x, _ = parts.layer_norm(p, "ln_out", x, {"implementation": settings.implementation})
    # A token shift's state is its last unmasked token, of each document and over all devices.
    borders: dict[str, Any] = {name: packing.get(name) for name in ("mask", "cu_seqlens")}
    borders |= {"time_axis_name": settings.time_axis_name, "implementation": "xla"}
    _, last = jaxlin.token_shift_mix(x, jnp.ones((1, x.shape[-1]), x.dtype), initial_state=state.hidden, **borders)
    return x, State(blocks, last)


def vocabulary_axes(p: Parameters, x: jax.Array) -> Axes:
    return split(x, len(p["head.weight"]), spec(p["head.weight"])[0])


def logits(p: Parameters, x: jax.Array) -> jax.Array:
    return parts.linear(p, "head", x, vocabulary_axes(p, x))


def _starting(settings: stack.Settings, p: Parameters) -> State:
    tuned = (p.get(f"blocks.{n}.{architecture.TIME_STATE}") for n in range(settings.layers))
    return State(tuple(layers.State(recurrence=None if x is None else x.mT) for x in tuned))


@program
def _apply(settings: stack.Settings, p: Parameters, *arrays: Any) -> tuple[jax.Array, State]:
    x, state = hidden(settings, p, *arrays)
    return logits(p, x), state


@program
def _initial_state(settings: stack.Settings, p: Parameters, *arrays: Any) -> State:
    _, shapes = jax.eval_shape(functools.partial(hidden, settings), p, *arrays)
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    return zeros._replace(blocks=tuple(map(stack.filled, _starting(settings, p).blocks, zeros.blocks)))
