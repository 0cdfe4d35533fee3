"""Generating tokens: one call for the prompts, then a compiled loop of one step a token."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxlin import Implementation
from jaxlin.layers.parts import Parameters, beside, precise
from jaxlin.layers.placement import placed, spec
from jaxlin.models import decoding, forward, stack
from jaxlin.models.forward import State
from jaxlin.ops import checks

NAME = "models.generate"
SHORTEST_PROMPT = 16  # lists are padded to a power of two from here on, so that few lengths are ever compiled
NO_TOKEN = -(2**31)


class Sampler(NamedTuple):
    key: jax.Array | None  # None is greedy
    temperature: jax.Array  # [...]
    top_p: jax.Array | None  # [...]


def generate(
    parameters: Parameters,
    prompts: ArrayLike | Sequence[int] | Sequence[Sequence[int]] | None,
    steps: int,
    *,
    key: jax.Array | None = None,
    temperature: ArrayLike = 1.0,
    top_p: ArrayLike = 1.0,
    stop: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    state: State | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, State]:
    """The next `steps` tokens of each prompt, [..., steps], and the state that has seen them all.

    `prompts` is an array [..., T], whose `mask` marks the tokens that count, or a list of prompts of any lengths.
    None goes on from `state`. `temperature=0` is greedy and needs no `key`. Otherwise a token is drawn from the
    likeliest ones that hold `top_p` of the probability. Each is one number, or one a row. A row ends at any token in
    `stop`, which then fills the rest of it.

    >>> tokens, state = models.generate(parameters, [[1, 2, 3], [4]], 5, key=jax.random.key(0), top_p=0.9)
    >>> more, state = models.generate(parameters, None, 5, temperature=0, state=state)
    """
    if not isinstance(steps, int | np.integer) or steps < 0:
        raise ValueError(f"{NAME}: steps must be an int from 0 on, got {steps!r}. Under jit, make it static.")
    last = getattr(state, "hidden", None)
    if prompts is None:
        if last is None:
            raise ValueError(f"{NAME}: expected prompts, or a state that has seen a token, got neither.")
        prompts = np.zeros((*last.shape[:-1], 0), np.int32)
    elif isinstance(prompts, Sequence):
        prompts, mask = _padded(prompts, mask)
    options: forward.Options = {"mask": mask, "implementation": implementation}
    settings, p, ids, state, packing = forward.checked(NAME, parameters, prompts, state, dtype, options)
    kept = True if mask is None or isinstance(mask, jax.core.Tracer) else mask
    if last is None and not np.broadcast_to(kept, ids.shape).any(-1).all():
        raise ValueError(f"{NAME}: each prompt needs a token, but one is empty. RWKV starts a text with token 0.")
    sampler, stops = _sampler(key, temperature, top_p, ids.shape[:-1]), _stops(stop)

    if ids.shape[-1]:
        state = _prefill(settings, p, ids, state, packing)
    settings = settings._replace(fused=decoding.suits(settings, p, state))
    return _decode(settings, p, state, sampler, stops, np.zeros((*ids.shape[:-1], steps), np.int32))


def _padded(prompts: Any, mask: ArrayLike | None) -> tuple[np.ndarray, ArrayLike | None]:
    """Lists of tokens as an array, and its mask."""
    rows = [np.asarray(row) for row in prompts] if len(prompts) and np.ndim(prompts[0]) else None
    every = [np.asarray(prompts)] if rows is None else rows
    if any(row.ndim != 1 or (row.size and row.dtype.kind not in "iu") for row in every):
        raise TypeError(f"{NAME}: prompts must hold tokens, which are ints. Encode text with the model's tokenizer.")
    if mask is not None:
        raise ValueError(f"{NAME}: expected a mask only beside an array of prompts, got lists. Lists need no padding.")
    lengths = np.array([len(row) for row in every])
    kept = np.arange(max(SHORTEST_PROMPT, 1 << int(lengths.max() - 1).bit_length())) < lengths[:, None]
    tokens = np.zeros(kept.shape, np.int64)
    tokens[kept] = np.concatenate(every)
    return (tokens[0], kept[0]) if rows is None else (tokens, kept)


def _sampler(key: jax.Array | None, temperature: Any, top_p: Any, rows: tuple[int, ...]) -> Sampler:
    def known(x: Any, otherwise: float) -> np.ndarray:
        return np.asarray(otherwise if isinstance(x, jax.core.Tracer) else x, np.float32)

    heat, share = known(temperature, 1), known(top_p, 0.5)
    if not ((heat >= 0).all() and ((share >= 0) & (share <= 1)).all()):
        raise ValueError(f"{NAME}: expected temperature >= 0 and top_p from 0 to 1, got {temperature} and {top_p}.")
    if heat.any() and key is None:
        raise ValueError(f"{NAME}: sampling needs a key, such as jax.random.key(0). temperature=0 needs none.")
    temperature, top_p = (
        checks.broadcast(NAME, name, jnp.asarray(x, jnp.float32), rows)
        for name, x in {"temperature": temperature, "top_p": top_p}.items()
    )
    return Sampler(key if heat.any() else None, temperature, top_p if (share < 1).any() else None)


def _stops(stop: Any) -> jax.Array | None:
    stop = np.asarray(list(stop)) if isinstance(stop, list | tuple | set) else stop
    if stop is None or np.size(stop) == 0:
        return None
    if np.ndim(stop) > 1 or isinstance(stop, str) or (isinstance(stop, np.ndarray) and stop.dtype.kind not in "iu"):
        raise TypeError(f"{NAME}: stop must be a token or a list of tokens, each of which ends a row, got {stop!r}.")
    return checks.array(NAME, "stop", stop, "int").astype(jnp.int32).reshape(-1)


@forward.program
def _prefill(settings: stack.Settings, *arrays: Any) -> State:
    return forward.hidden(settings, *arrays)[1]


def draw(logits: jax.Array, sampler: Sampler, step: jax.Array) -> jax.Array:
    """A token for each row of logits [..., vocabulary]."""
    likeliest = logits.argmax(-1).astype(jnp.int32)
    if sampler.key is None:
        return likeliest
    temperature = placed(sampler.temperature, *spec(likeliest))
    greedy = temperature == 0
    logits = (logits - logits.max(-1, keepdims=True)) / jnp.where(greedy, 1, temperature)[..., None]
    if sampler.top_p is not None:
        falling = -jnp.sort(-logits, -1, stable=False)
        shares = jax.nn.softmax(falling)
        needed = (jnp.cumsum(shares, -1) - shares < sampler.top_p[..., None]) | (sampler.top_p[..., None] == 1)
        logits = jnp.where(logits >= jnp.where(needed, falling, 0).min(-1, keepdims=True), logits, -jnp.inf)
    drawn = jax.random.categorical(jax.random.fold_in(sampler.key, step), logits)
    return jnp.where(greedy, likeliest, drawn.astype(jnp.int32))


def _is_live(token: jax.Array, stops: jax.Array) -> jax.Array:
    return (token[..., None] != beside(token[..., None], stops)).all(-1)


@forward.program
def _decode(
    settings: stack.Settings, p: Parameters, state: State, sampler: Sampler, stops: jax.Array | None, written: jax.Array
) -> tuple[jax.Array, State]:
    """Fills `written` [..., steps]. Once a row has ended, its tokens are masked."""
    p, steps = stack.narrowed(p, settings.dtype), written.shape[-1]

    def step(n: jax.Array, token: jax.Array, state: State, run: Callable[..., Any]) -> tuple[jax.Array, State]:
        x = jnp.asarray(state.hidden, settings.dtype)
        drawn = draw(precise(placed(forward.logits(p, x), *spec(x)[:-1])), sampler, n)
        packing = {} if stops is None else {"mask": (live := _is_live(token, stops))[..., None]}
        token = drawn if stops is None else jnp.where(live, drawn, token)
        return token, forward.hidden(settings, p, token[..., None], state, packing, run)[1]

    def goes_on(carry: tuple[Any, ...]) -> jax.Array:
        return (carry[0] < steps) if stops is None else (carry[0] < steps) & _is_live(carry[1], stops).any()

    def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        n, token, state, written = carry
        token, state = step(n, token, state, decoding.run if settings.fused else stack.run)
        return n + 1, token, state, jnp.where(beside(written, jnp.arange(steps)) >= n, token[..., None], written)

    token = jnp.zeros_like(jnp.asarray(state.hidden)[..., 0], jnp.int32)
    token, zeros = jax.tree.map(
        jnp.zeros_like, jax.eval_shape(functools.partial(step, run=stack.run), jnp.int32(0), token, state)
    )
    state = State(tuple(map(stack.filled, state.blocks, zeros.blocks)), stack.like(zeros.hidden, state.hidden))
    first = jnp.int32(0), token + NO_TOKEN, state, token[..., None] + written
    _, _, state, written = jax.lax.while_loop(goes_on, body, first)
    return written, state
