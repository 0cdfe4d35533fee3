"""Triton's interpreter spends a third of its time building the same few types again. Here it looks them up."""

import contextlib
import functools
from unittest import mock

import triton.language as tl
from triton.runtime import interpreter

from jaxlin.triton import interpreter as ours

_block_types, _tensors, _patched = {}, {}, ours._patched
_new_block_type, _new_tensor = tl.block_type.__init__, tl.tensor.__init__
_numpy_dtype = functools.cache(interpreter._get_np_dtype)


def _block_type(self, element, shape):
    key = element.name, *map(int, shape)
    if key not in _block_types:
        _new_block_type(self, element, shape)
        _block_types[key] = vars(self)
    self.__dict__ = _block_types[key]


def _tensor(self, handle, kind):
    if kind.name not in _tensors:
        _new_tensor(self, None, kind)
        _tensors[kind.name] = vars(self)
    self.__dict__ = _tensors[kind.name] | {"handle": handle}


def _dtype(kind):
    return _numpy_dtype(kind.scalar if type(kind.scalar) is tl.dtype else tl.uint64)


@contextlib.contextmanager
def patched():
    """In place of jaxlin's own `_patched`."""
    with (
        _patched(),
        mock.patch.object(tl.block_type, "__init__", _block_type),
        mock.patch.object(tl.tensor, "__init__", _tensor),
        mock.patch.object(interpreter, "_get_np_dtype", _dtype),
    ):
        yield
