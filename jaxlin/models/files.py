"""The tensors in a file or a folder of weights, each read only when it is asked for."""

import contextlib
import functools
import json
from pathlib import Path

import safetensors

from jaxlin.models import pth
from jaxlin.models.pth import Tensor

SUFFIXES = ".safetensors", ".pth", ".bin"  # in the order of preference
SAFETENSORS_DTYPES = "BF16", "F16", "F32", "F64"
# What else people download, by its first bytes.
OTHER_FILES = {
    (b"version https://git-lfs",): "it is a Git LFS pointer, not the weights. Run `git lfs pull`",
    (b"<!doctype", b"<html"): "it is a web page. Download the file itself: on Hugging Face, from /resolve/, not /blob/",
    (b"gguf\x02\0", b"gguf\x03\0"): "it is a GGUF file, for llama.cpp. Download the .pth or safetensors weights",
    (b"\x80\x02\x8a\x0a",): "it has the format from before PyTorch 1.6. Load it and save it again with PyTorch",
}


def tensors(path: Path, opened: contextlib.ExitStack) -> dict[str, Tensor]:
    """By their names in the file. They can be read until `opened` closes."""
    if path.is_dir():
        path = _chosen(path)
    if not path.name.endswith(".index.json"):
        return _in_file(path, opened)
    with pth.naming(path):
        index = json.loads(path.read_bytes())
        shards = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(shards, dict) or not all(isinstance(x, str) and Path(x).name == x for x in shards.values()):
            raise ValueError("its weight_map must name files in its own folder")
        if missing := sorted({name for name in shards.values() if not (path.parent / name).exists()}):
            raise ValueError(f"its folder lacks {', '.join(missing)}. Was the download cut short?")
    found: dict[str, Tensor] = {}
    for name in sorted(set(shards.values())):
        found |= _in_file(path.parent / name, opened)
    return found


def _chosen(folder: Path) -> Path:
    for pattern in (f"*{suffix}{index}" for suffix in SUFFIXES for index in (".index.json", "")):
        found = sorted(x for x in folder.glob(pattern) if not x.name.startswith("."))  # macOS adds ._ files
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(x.name for x in found)
            raise ValueError(f"{folder}: it holds {names}. Name one of them, or add the shards' index.json.")
    raise FileNotFoundError(f"{folder}: it holds no file that ends in {', '.join(SUFFIXES)}.")


def _in_file(path: Path, opened: contextlib.ExitStack) -> dict[str, Tensor]:
    with path.open("rb") as file:
        start = file.read(256)
    with pth.naming(path):
        if start.startswith(b"PK\x03\x04"):
            return pth.tensors(path, opened)
        if start[8:9] == b"{":
            return _in_safetensors(path, opened)
        text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        other = "it is neither a .pth nor a safetensors file" if start else "it is empty"
        raise ValueError(next((cause for marks, cause in OTHER_FILES.items() if text.startswith(marks)), other))


def _in_safetensors(path: Path, opened: contextlib.ExitStack) -> dict[str, Tensor]:
    try:
        file = opened.enter_context(safetensors.safe_open(path, "numpy"))
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut short or damaged ({error})") from error
    found = {}
    for name in file.offset_keys():
        dtype, shape = file.get_slice(name).get_dtype(), tuple(file.get_slice(name).get_shape())
        if dtype not in SAFETENSORS_DTYPES:
            raise pth.quantised(name, dtype)
        found[name] = Tensor(shape, functools.partial(file.get_tensor, name))
    return found
