"""Making a block's parameters: afresh, or from a checkpoint."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlin.layers.parts import Parameters

# Each parameter's axes. A letter is a size that the first parameter with it decides; "H*N" is a product.
type Layout = dict[str, str]
type Shape = tuple[int, ...]
type Shapes = Mapping[str, Shape]

OTHER_ARCHITECTURE = "Is the checkpoint of another architecture?"
MOST_LISTED = 6  # names in one error


def norms_layout(layer: int) -> Layout:
    """Only the first block has `ln0`, which normalises the embeddings."""
    names = ("ln1", "ln2", "att.ln_x") + ("ln0",) * (layer == 0)
    return {f"{name}.{part}": "H*N" for name in names for part in ("weight", "bias")}


def check_sizes(block: str, width: int, head_size: int, layer: int, layers: int) -> None:
    if head_size < 2 or width < head_size or width % head_size:
        raise ValueError(f"{block}: width must be a multiple of a head_size >= 2, got {width} and {head_size}.")
    if not 0 <= layer < layers:
        raise ValueError(f"{block}: layer must be from 0 to layers - 1 = {layers - 1}, got {layer}.")


def size(block: str, name: str, n: int) -> int:
    if not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"{block}: {name} must be a positive int, got {n!r}.")
    return int(n)


def ranks(block: str, given: Mapping[str, int] | None, defaults: dict[str, int]) -> dict[str, int]:
    if unknown := (given or {}).keys() - defaults.keys():
        raise ValueError(f"{block}: the keys of ranks must be among {list(defaults)}, got {sorted(unknown)}.")
    return {name: size(block, f"ranks[{name!r}]", n) for name, n in {**defaults, **(given or {})}.items()}


def initial_norms(width: int, layer: int, layers: int) -> dict[str, Any]:
    values = {name: np.full(width, float(name.endswith("weight"))) for name in norms_layout(layer)}
    return values | {"att.ln_x.weight": np.full(width, ((1 + layer) / layers) ** 0.7)}


def orthogonal(keys: Iterator[jax.Array], gain: float, rows: int, columns: int) -> jax.Array:
    return jax.nn.initializers.orthogonal(gain)(next(keys), (rows, columns), jnp.float32)


def cast(block: str, argument: str, parameters: Parameters, dtype: DTypeLike) -> Parameters:
    """The parameters in the dtype that a module's `argument` asks for."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            f"{block}: {argument} must be a floating dtype, got {jnp.dtype(dtype)}. Blocks do not quantise."
        )
    return {name: x.astype(dtype) for name, x in parameters.items()}


def load(
    block: str, layout: Layout, checkpoint: Mapping[str, Any], layer: int, unused: tuple[str, ...] = ()
) -> Parameters:
    """One block's entries, in their own dtypes. Those that are `unused` may be there or not."""
    if not hasattr(checkpoint, "items"):
        raise TypeError(
            f"{block}: checkpoint must be a mapping of names to arrays, got {type(checkpoint).__name__}. Read a file "
            "with jaxlin.models.load(path)."
        )
    prefix = f"blocks.{layer}."
    entries = {name.removeprefix(prefix): x for name, x in checkpoint.items() if str(name).startswith(prefix)}
    if not entries:
        raise ValueError(
            f"{block}: no entry of the checkpoint starts with {prefix!r}. It has {list(checkpoint)[:3]}..."
        )
    tuned = "A time_state is no parameter: take it out, and pass State(recurrence=time_state.mT) to the call."
    hint = tuned if "att.time_state" in entries else OTHER_ARCHITECTURE
    check_names(f"{block}: this block", layout, entries.keys() - (set(unused) - layout.keys()), prefix, hint)
    arrays = {name: _array(block, prefix + name, entries[name]) for name in layout}
    shapes = fitted(block, layout, {name: x.shape for name, x in arrays.items()}, prefix, {})
    return {name: x.reshape(shapes[name]) for name, x in arrays.items()}


def check_names(subject: str, wanted: Collection[str], got: Collection[str], prefix: str, hint: str) -> None:
    def listed(names: list[str]) -> str:
        more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
        return ", ".join(prefix + name for name in names[:MOST_LISTED]) + more

    problems = {"lacks": set(wanted) - set(got), "has no place for": set(got) - set(wanted)}
    if found := [f"{what} {listed(sorted(names))}" for what, names in problems.items() if names]:
        raise ValueError(f"{subject} {', and '.join(found)}. {hint}")


def fitted(subject: str, layout: Layout, shapes: Shapes, prefix: str, sizes: dict[str, int]) -> dict[str, Shape]:
    """The shapes, checked against the layout and the `sizes` known so far. The official [1, 1, C] becomes [C]."""
    result = {}
    for name, axes in layout.items():
        given, letters = shapes[name], axes.split()
        spare = max(len(given) - len(letters), 0)
        shape = result[name] = given[spare:] if given[:spare] == (1,) * spare else given
        if len(shape) == len(letters):
            sizes = {a: n for a, n in zip(letters, shape, strict=True) if a.isidentifier()} | sizes
        wanted = tuple(
            math.prod(int(a) if a.isdigit() else sizes.get(a, 0) for a in b.split("*")) or b for b in letters
        )
        if shape != wanted:
            raise ValueError(
                f"{subject}: {prefix}{name} must have shape [{', '.join(letters)}] = {wanted}, got {given}."
            )
    return result


def _array(block: str, name: str, x: Any) -> jax.Array:
    """A copy on the default device. NumPy reads PyTorch's bfloat16 only by way of JAX."""
    dtype = str(getattr(x, "dtype", type(x).__name__)).removeprefix("torch.")
    if dtype not in ("bfloat16", "float16", "float32", "float64"):
        raise TypeError(
            f"{block}: {name} must be an array of bfloat16, float16 or float32, got {dtype}. Multiply quantised "
            "weights by their scales first."
        )
    return jnp.array(np.asarray(jnp.from_dlpack(x.detach().cpu().contiguous())) if hasattr(x, "detach") else x)
