"""Writes what torch.save writes, for machines without PyTorch. An optional test compares the two."""

import collections
import io
import pickle
import sys
import types
import zipfile
from typing import NamedTuple
from unittest import mock

import numpy as np

STORAGES = {"bfloat16": "BFloat16Storage", "float16": "HalfStorage", "float32": "FloatStorage", "int8": "CharStorage"}
torch, utils = types.ModuleType("torch"), types.ModuleType("torch._utils")
for kind in STORAGES.values():
    setattr(torch, kind, type(kind, (), {"__module__": "torch"}))
utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})


class View(NamedTuple):
    storage: np.ndarray
    offset: int
    shape: tuple
    strides: tuple

    def __reduce__(self):
        return utils._rebuild_tensor_v2, (*self, False, collections.OrderedDict())


def tensor(x):
    x = np.ascontiguousarray(x)
    return View(x.reshape(-1), 0, x.shape, tuple(n // x.itemsize for n in x.strides))


def save(value, path, protocol=2):
    storages, data = {}, io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, x):
            if isinstance(x, np.ndarray):
                key, _ = storages.setdefault(id(x), (str(len(storages)), x))
                return "storage", getattr(torch, STORAGES[x.dtype.name]), key, "cuda:0", x.size

    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}):
        Pickler(data, protocol).dump(value)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data.getvalue())
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")
        for key, x in storages.values():
            archive.writestr(f"archive/data/{key}", x.tobytes())
    return path
