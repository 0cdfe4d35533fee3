"""Making a block's parameters: afresh, or from a checkpoint."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlin.layers.parts import Parameters

# Each parameter's axes. A letter is a size that the first parameter with it decides; "H*N" is a product.
type Layout = dict[str, str]


def norms_layout(layer: int) -> Layout:
    """Only the first block has `ln0`, which normalises the embeddings."""
    names = ("ln1", "ln2", "att.ln_x") + ("ln0",) * (layer == 0)
    return {f"{name}.{part}": "H*N" for name in names for part in ("weight", "bias")}


def check_sizes(block: str, width: int, head_size: int, layer: int, layers: int) -> None:
    if head_size < 2 or width < head_size or width % head_size:
        raise ValueError(f"{block}: width must be a multiple of a head_size >= 2, got {width} and {head_size}.")
    if not 0 <= layer < layers:
        raise ValueError(f"{block}: layer must be from 0 to layers - 1 = {layers - 1}, got {layer}.")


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
            "with safetensors.numpy.load_file(path) or torch.load(path, weights_only=True)."
        )
    prefix = f"blocks.{layer}."
    entries = {name.removeprefix(prefix): x for name, x in checkpoint.items() if str(name).startswith(prefix)}
    if not entries:
        raise ValueError(
            f"{block}: no entry of the checkpoint starts with {prefix!r}. It has {list(checkpoint)[:3]}..."
        )
    problems = {
        "lacks": layout.keys() - entries.keys(),
        "has no place for": entries.keys() - layout.keys() - set(unused),
    }
    if found := [
        f"{what} {', '.join(prefix + name for name in sorted(names))}" for what, names in problems.items() if names
    ]:
        tuned = "A time_state is no parameter: take it out, and pass State(recurrence=time_state.mT) to the call."
        hint = tuned if "att.time_state" in entries else "Is the checkpoint of another architecture?"
        raise ValueError(f"{block}: this block {', and '.join(found)}. {hint}")

    sizes: dict[str, int] = {}
    parameters = {}
    for name, axes in layout.items():
        x, letters = _array(block, prefix + name, entries[name]), axes.split()
        spare = max(x.ndim - len(letters), 0)  # the official vectors are [1, 1, C]
        shape = x.shape[spare:] if x.shape[:spare] == (1,) * spare else x.shape
        if len(shape) == len(letters):
            sizes = {a: n for a, n in zip(letters, shape, strict=True) if a.isalpha()} | sizes
        wanted = tuple(
            math.prod(int(a) if a.isdigit() else sizes.get(a, 0) for a in b.split("*")) or b for b in letters
        )
        if shape != wanted:
            raise ValueError(
                f"{block}: {prefix}{name} must have shape [{', '.join(letters)}] = {wanted}, got {x.shape}."
            )
        parameters[name] = x.reshape(shape)
    return parameters


def _array(block: str, name: str, x: Any) -> jax.Array:
    """A copy on the default device. NumPy reads PyTorch's bfloat16 only by way of JAX."""
    dtype = str(getattr(x, "dtype", type(x).__name__)).removeprefix("torch.")
    if dtype not in ("bfloat16", "float16", "float32", "float64"):
        raise TypeError(
            f"{block}: {name} must be an array of bfloat16, float16 or float32, got {dtype}. Multiply quantised "
            "weights by their scales first."
        )
    return jnp.array(np.asarray(jnp.from_dlpack(x.detach().cpu().contiguous())) if hasattr(x, "detach") else x)
