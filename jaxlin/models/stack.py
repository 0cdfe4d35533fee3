"""A model's blocks, one after another: written out, or as one block in a `lax.scan`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlin import Implementation
from jaxlin.layers import State, parts, rwkv7
from jaxlin.layers.parts import Parameters
from jaxlin.layers.placement import placed, spec
from jaxlin.models import architecture
from jaxlin.sharding import vary_like

type Carry = tuple[Any, ...]  # x, and RWKV7's v_first


class Settings(NamedTuple):
    """All that a model's call depends on but its arrays."""

    subject: str  # the function that was called
    kind: ModuleType
    layers: int
    dtype: jnp.dtype
    mesh: jax.sharding.AbstractMesh | None
    time_axis_name: str | None
    implementation: Implementation | None
    scan_layers: bool
    remat: bool | Callable[..., bool]
    fused: bool = False  # whether `generate` takes its steps through decoding.py


def run(
    settings: Settings, p: Parameters, x: jax.Array, states: tuple[State, ...], packing: dict[str, jax.Array]
) -> tuple[jax.Array, tuple[State, ...]]:
    """The embeddings x [..., T, C] after all blocks, and the blocks' states."""
    blocks = [architecture.block(p, n) for n in range(settings.layers)]
    blocks = [{name: y for name, y in each.items() if name != architecture.TIME_STATE} for each in blocks]
    carry: Carry = (x, None) if settings.kind is rwkv7 else (x,)
    step: Callable[..., Any] = functools.partial(_block, settings)
    if settings.remat:
        policy = settings.remat if callable(settings.remat) else None
        step = jax.checkpoint(step, policy=policy, prevent_cse=not settings.scan_layers)
    if settings.scan_layers and settings.layers > 1:
        return _scanned(settings, functools.partial(step, packing), carry, blocks, states)
    finals = []
    for layer in zip(blocks, states, strict=True):
        carry, final = step(packing, carry, layer)
        finals.append(final)
    return carry[0], tuple(finals)


@functools.partial(jax.jit, static_argnums=0)  # so that blocks of one shape are traced and lowered once
def _block(
    settings: Settings, packing: dict[str, jax.Array], carry: Carry, layer: tuple[Parameters, State]
) -> tuple[Carry, State]:
    (p, state), options = layer, {"time_axis_name": settings.time_axis_name, "implementation": settings.implementation}
    *results, final = settings.kind.block(p, *carry, state, **packing, **options)
    return tuple(results), final


def narrowed(p: Parameters, dtype: jnp.dtype) -> Parameters:
    """The parameters, with the matrices rounded ahead where each use would round them to bfloat16 anyway."""
    rounded = (name for name, x in p.items() if dtype == jnp.bfloat16 and architecture.is_matrix(name, x.shape))
    return p | {name: p[name].astype(dtype) for name in rounded}


def like(zeros: Any, x: Any) -> jax.Array:
    """x with the shape, dtype and sharding of `zeros`."""
    return zeros + placed(jnp.broadcast_to(jnp.asarray(x, zeros.dtype), zeros.shape), *spec(zeros))


def filled(state: State, zeros: State) -> State:
    """The state with the fields of `zeros`, each `like` it."""
    given = {name: x for name, x in state._asdict().items() if x is not None}
    return zeros._replace(**{name: like(getattr(zeros, name), x) for name, x in given.items()})


def _scanned(
    settings: Settings, step: Callable[..., Any], carry: Carry, blocks: list[Parameters], states: tuple[State, ...]
) -> tuple[jax.Array, tuple[State, ...]]:
    first = jax.eval_shape(step, carry, (blocks[0], states[0]))
    (_, *shared), zeros = jax.tree.map(jnp.zeros_like, first)
    if any(x is not None for state in states for x in state):
        states = tuple(
            filled(state, zeros if state.segment_id is not None else zeros.with_segment_id(None)) for state in states
        )

    # The first block loses its norm of the embeddings. In RWKV7 it gains a value residual, which mixes v with itself.
    x = vary_like(parts.layer_norm(blocks[0], "ln0", carry[0], {"implementation": settings.implementation})[0], first)
    blocks[0] = {name: y for name, y in blocks[0].items() if not name.startswith("ln0.")}
    if settings.kind is rwkv7:
        blocks[0] |= {name: jnp.zeros_like(blocks[1][name]) for name in rwkv7.VALUE_RESIDUAL}
        blocks = [p | {rwkv7.IS_FIRST: jnp.float32(n == 0)} for n, p in enumerate(blocks)]
    shapes = [{(name, y.shape) for name, y in p.items()} for p in blocks]
    if odd := set.union(*shapes) - set.intersection(*shapes):
        raise ValueError(
            f"{settings.subject}: scan_layers needs blocks that are alike, but {min(odd)[0]} differs among them."
        )

    stacked = jax.tree.map(
        lambda *each: jnp.stack(each), *zip((narrowed(p, settings.dtype) for p in blocks), states, strict=True)
    )
    carry, finals = jax.lax.scan(step, (x, *shared), stacked)
    return carry[0], tuple(jax.tree.map(lambda y, n=n: y[n], finals) for n in range(len(blocks)))
