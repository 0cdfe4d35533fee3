"""The way from a block's arguments to its formulas and back: the checks, the mask, the mesh and the document's id."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlin import documents, time_axis
from jaxlin.layers import placement
from jaxlin.layers.parts import Parameters
from jaxlin.ops import checks, recurrence
from jaxlin.ops import options as ops
from jaxlin.ops.positions import last_segment_id


class Options(NamedTuple):
    """The keyword arguments of every block."""

    resets: ArrayLike | None
    segment_ids: ArrayLike | None
    cu_seqlens: ArrayLike | None
    mask: ArrayLike | None
    time_axis_name: str | None
    implementation: ops.Implementation | None


class Block(NamedTuple):
    """A kind of block, with its sizes."""

    name: str
    formulas: Callable[..., tuple[Any, ...]]  # (p, x, state, H, options, *shared) to (x, *shared, state)
    State: type[Any]
    C: int
    H: int = 0  # a channel mix has no heads
    K: int = 0
    V: int = 0


def run(block: Block, p: Parameters, x: jax.Array, state: Any, options: Options, *shared: Any) -> Any:
    """The block's results. `shared` is what one block hands to the next beside x."""
    name = block.name
    x = checks.array(name, "x", x, "float")
    if x.ndim < 2 or x.shape[-1] != block.C:
        raise ValueError(f"{name}: x must have shape [..., T, C = {block.C}], got {x.shape}. One token is T = 1.")
    for each, y in p.items():
        if not jnp.issubdtype(y.dtype, jnp.floating):
            raise TypeError(
                f"{name}: {each} must be floating, got {y.dtype}. Multiply quantised weights by their scales."
            )
    k, v = (jax.ShapeDtypeStruct((*x.shape[:-1], block.H, width), x.dtype) for width in (block.K, block.V))
    time_axis.check(name, options.time_axis_name)
    borders = ops.given(name, None, None, None, None, None, options.cu_seqlens)
    ops.check_borders(name, options.cu_seqlens, x.shape[-2], options.time_axis_name)
    ops.implementation(name, options.implementation, {"x": x}, recurrence.too_large(k, v, borders.get("cu_seqlens")))
    settings, state = (options.time_axis_name, options.implementation), _state(block, x, state, borders)
    packing = _packing(name, x, state, options)

    arrays = dict(p), x, state, packing, shared
    mesh = placement.explicit_mesh(arrays)
    return _run(block, settings, *arrays) if mesh is None else _run_on_mesh(mesh, block, settings, *arrays)


def _state(block: Block, x: jax.Array, state: Any, borders: dict[str, jax.Array]) -> Any:
    """The state, with all its leading axes."""
    state = block.State() if state is None else state
    if not isinstance(state, block.State):
        wanted, got = (f"{kind.__module__}.{kind.__name__}" for kind in (block.State, type(state)))
        raise TypeError(f"{block.name}: state must be a {wanted}, got {got}. Pass the state that this block returned.")

    def checked(field: str, y: Any) -> Any:
        if y is None or (field == "segment_id" and type(y) is int):  # which takes the dtype of segment_ids
            return y
        if field == "recurrence" and not block.H:
            return None
        name, is_count = f"state.{field}", field in ("position", "segment_id")
        y = checks.array(block.name, name, y, "int" if is_count else "float")
        axes = "" if is_count else "HKV" if field == "recurrence" else "C"
        return ops.state(block.name, name, y, borders, x.shape[:-1], **{axis: getattr(block, axis) for axis in axes})

    return state._make(map(checked, state._fields, state))


def _packing(name: str, x: jax.Array, state: Any, options: Options) -> dict[str, jax.Array]:
    """The ops' array options, with x's leading axes."""
    resets, segment_ids, mask = options.resets, options.segment_ids, options.mask
    before = None if segment_ids is None else state.segment_id
    packing = ops.given(name, None, resets, segment_ids, mask, before, options.cu_seqlens)
    packing = documents.masked(ops.broadcast(name, packing, x.shape[:-1]), x.shape[-2])
    if segment_ids is not None and before is None and any(y is not None for y in state):
        raise ValueError(
            f"{name}: expected a state with a segment_id beside segment_ids, got one without. Pass "
            "state.with_segment_id(id), with the id of the last token that the state saw or, if the state starts this "
            "call's first document, that one's id."
        )
    return packing


def _run(
    block: Block,
    settings: tuple[Any, ...],
    p: Parameters,
    x: jax.Array,
    state: Any,
    packing: dict[str, jax.Array],
    shared: tuple[Any, ...],
) -> tuple[Any, ...]:
    options, axes = packing | {"time_axis_name": settings[0], "implementation": settings[1]}, placement.spec(x)

    def unmasked(y: jax.Array) -> jax.Array:
        """Zeros in place of masked tokens, which may hold NaN and would pass it to the parameters' gradients."""
        return jnp.where(placement.placed(packing["mask"], *axes[:-1])[..., None], y, 0) if "mask" in packing else y

    # The norms need whole channels. Matrices are placed by the products that use them.
    p = {name: y if y.ndim == 2 else placement.placed(y) for name, y in p.items()}
    x = unmasked(placement.placed(x, *axes[:-1]))
    y, *results, final = block.formulas(p, x, state, block.H, options, *shared)
    tokens: dict[str, Any] = {name: options.get(name) for name in ("segment_ids", "mask", "time_axis_name")}
    last = last_segment_id(block.name, x, packing.get("initial_segment_id", state.segment_id), **tokens)
    return placement.placed(unmasked(y), *axes), *results, final.with_segment_id(last)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_on_mesh(mesh: jax.sharding.AbstractMesh, *arguments: Any) -> tuple[Any, ...]:
    """As one program, since without `jax.set_mesh` an operation finds its devices only through its own operands."""
    with jax.sharding.use_abstract_mesh(mesh):
        return _run(*arguments)
