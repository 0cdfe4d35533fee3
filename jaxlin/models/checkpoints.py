"""Loading and saving a model's parameters."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

from jaxlin.layers.parts import Parameters
from jaxlin.models import architecture, files, names, placement, pth

NORMS = re.compile(r"(^|\.)ln\w+\.(weight|bias)$")


def load(
    path: str | os.PathLike[str], *, dtype: DTypeLike | None = None, sharding: placement.Placement = None
) -> Parameters:
    """The parameters in a `.pth` file, a safetensors file or a folder of shards, under the official names.

    They keep the file's dtypes unless `dtype` is given. `sharding` is a sharding, or a function from a parameter's name
    and shape to one. A file of only tuned states or LoRA pairs gives just those. No code from the file is ever run.

    >>> models.save(parameters, folder / "model.safetensors")
    >>> models.load(folder, dtype=jnp.bfloat16)["emb.weight"].dtype.name
    'bfloat16'
    """
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"models.load: dtype must be a floating dtype, got {jnp.dtype(dtype)}. It does not quantise.")
    path, parameters = Path(path).expanduser(), {}
    with contextlib.ExitStack() as opened:
        found = files.tensors(path, opened)
        with pth.naming(path):
            found = names.official(found)
        shapes = {name: tensor.shape for name, tensor in found.items()}
        if not architecture.is_only_tuning(shapes):
            shapes = architecture.described(str(path), shapes).shapes
        for name, shape in shapes.items():  # one tensor at a time on the host
            x = found[name].read().reshape(shape)
            x = x if dtype is None else x.astype(dtype, copy=False)
            parameters[name] = placement.put(name, x, shape, sharding).block_until_ready()
    return parameters


def save(parameters: Parameters, path: str | os.PathLike[str]) -> None:
    """Write a model, or only its tuned states or LoRA pairs, as safetensors with the official names and shapes.

    The file is replaced in one step, so an interrupted call leaves the old one whole.

    >>> models.save(models.time_states(parameters), folder / "state.st")
    """
    path = Path(path).expanduser()
    if path.suffix in (".pth", ".pt", ".bin") or path.is_dir():
        raise ValueError(f"models.save: path must name a safetensors file, such as model.safetensors, got {path}.")
    if not architecture.is_only_tuning(parameters):
        architecture.of("models.save", parameters)
    arrays = {name: np.ascontiguousarray(x) for name, x in parameters.items()}
    arrays = {name: x[None, None] if x.ndim == 1 and not NORMS.search(name) else x for name, x in arrays.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would let only the owner read it
        safetensors.numpy.save_file(arrays, draft, {"format": "pt"})
        draft.chmod(mode)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
