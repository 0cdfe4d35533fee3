"""PyTorch's checkpoints, without PyTorch: a zip archive of one pickle, and of the storages that its tensors view."""

import contextlib
import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlin.layers.parameters import Shape
from jaxlin.models import pickles
from jaxlin.models.pickles import Call, Global, Persistent

DTYPES = {"torch.BFloat16Storage": jnp.bfloat16, "torch.HalfStorage": jnp.float16}
DTYPES |= {"torch.FloatStorage": jnp.float32, "torch.DoubleStorage": jnp.float64}
WRAPPERS = "state_dict", "module"  # where Lightning and DeepSpeed keep the weights
MOST_AXES = 8


class Tensor(NamedTuple):
    shape: Shape
    read: Callable[[], np.ndarray]


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Starts each ValueError with the file's name."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def quantised(name: str, dtype: str) -> ValueError:
    return ValueError(f"{name} is {dtype}, and quantised weights are not supported. Download the unquantised ones")


@contextlib.contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, NotImplementedError, OSError, OverflowError, RuntimeError) as error:
        raise ValueError(f"it is cut short or damaged ({error})") from error


def tensors(path: Path, opened: contextlib.ExitStack) -> dict[str, Tensor]:
    with _unzipping():
        archive = opened.enter_context(zipfile.ZipFile(path))
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members or any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("it is a zip archive, but not as torch.save writes them. Does it need unpacking?")
        if max(max(member.file_size, member.compress_size) for member in members.values()) > path.stat().st_size:
            raise ValueError("it is damaged: one of its parts has a size that the file cannot hold")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it was saved on a big-endian machine. Load it and save it again with PyTorch")
        entries = pickles.read(archive.read(members["data.pkl"]))
    if not isinstance(entries, dict):
        raise ValueError(f"it holds {_described(entries)}, not a dict of tensors. Save the model's state_dict()")
    entries = next((entries[name] for name in WRAPPERS if isinstance(entries.get(name), dict)), entries)
    return {name: _tensor(path, archive, members, name, value) for name, value in entries.items()}


def _described(value: Any) -> str:
    match value:
        case Call(Global(name), _) | Global(name):
            return f"{name}, which was not run"
    return f"a value of type {type(value).__name__}"


def _tensor(path: Path, archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo], name: str, value: Any) -> Tensor:
    match value:
        case Call(Global("torch._utils._rebuild_parameter"), [data, *_]):
            value = data
    match value:
        case Call(Global("torch._utils._rebuild_qtensor"), _):
            raise quantised(name, "a quantised tensor")
        case Call(Global("torch._utils._rebuild_tensor_v3"), [_, _, _, _, _, _, Global(kind), *_]):
            raise quantised(name, kind)
        case Call(
            Global("torch._utils._rebuild_tensor_v2"),
            [Persistent(["storage", Global(kind), str(key), *_]), offset, tuple(shape), tuple(strides), *_],
        ):
            if kind not in DTYPES:
                raise quantised(name, f"a {kind}")
        case _:
            raise ValueError(f"{name} is {_described(value)}, not a tensor")

    dtype, member = np.dtype(DTYPES[kind]), members.get(f"data/{key}")
    sizes = offset, *shape, *strides
    if not len(shape) == len(strides) <= MOST_AXES or not all(type(n) is int and 0 <= n < 2**48 for n in sizes):
        raise ValueError(f"it is damaged: {name} has no valid shape")
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    if member is None or max(offset + span, math.prod(shape)) * dtype.itemsize > member.file_size:
        raise ValueError(f"it is damaged: {name} has the shape {shape}, a size that the file cannot hold")

    def read() -> np.ndarray:
        with naming(path), _unzipping(), archive.open(member) as file:
            file.seek(offset * dtype.itemsize)
            data = file.read(span * dtype.itemsize)
            if len(data) < span * dtype.itemsize:
                raise EOFError(f"{name} ends early")
        return np.ndarray(shape, dtype, data, strides=[n * dtype.itemsize for n in strides])

    return Tensor(shape, read)
