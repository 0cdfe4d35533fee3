"""The instructions that work within a thread. Registers are arrays of unsigned integers."""

import operator

import ml_dtypes
import numpy as np

DTYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in zip("busf", "uuif", strict=True)
    for bits in (16, 32, 64)
}
DTYPES |= {"pred": np.dtype(bool), "bf16": np.dtype(ml_dtypes.bfloat16), "bf16x2": np.dtype("u4")}
FUNCTIONS = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "xor", "eq", "lt", "le", "gt", "ge")
    },
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "min": np.fmin, "max": np.fmax},
    **{"mov": lambda x: x, "cvta": lambda x: x, "mad": lambda x, y, z: x * y + z, "ex2": np.exp2},
    "fma": lambda x, y, z: (np.float64(x) * y + z).astype(np.float32),
    "ne": lambda x, y: (x < y) | (x > y),
    "equ": lambda x, y: ~((x < y) | (x > y)),
    "div": lambda x, y: np.trunc(x / y).astype(x.dtype),
    "shl": lambda x, n: x << n.astype(x.dtype),
    "shr": lambda x, n: x >> n.astype(x.dtype),
    "bfe": lambda x, first, count: x >> first & (1 << count) - 1,
    "selp": lambda x, y, chosen: np.where(chosen, x, y),
}


def floats(pairs, form="bf16"):
    """Packed registers, with each pair on a new last axis."""
    return np.ascontiguousarray(pairs)[..., None].view(DTYPES[form]).astype(np.float32)


def packed(x, form="bf16"):
    return np.ascontiguousarray(x.astype(DTYPES[form])).view(np.uint32)[..., 0]


def decode(name, *suffixes):
    """The function, and the types that it takes its operands as."""
    kind = suffixes[-1]
    function = FUNCTIONS.get(suffixes[0] if name in ("setp", "set") else name)
    if name == "cvt" and "x2" in suffixes[-2]:
        return lambda high, low: packed(np.stack([low, high], -1), suffixes[-2][:-2]), ["f32"] * 2
    if name == "cvt":
        return lambda x: x.astype(DTYPES[suffixes[-2]]), [kind]
    if name == "set":
        return lambda x, y: (function(floats(x), floats(y)) * np.uint16(0xFFFF)).view(np.uint32)[:, 0], [kind] * 2
    if kind == "bf16x2" and name == "setp":
        return lambda x, y: tuple(function(floats(x), floats(y)).T), [kind] * 2
    if kind == "bf16x2":
        return lambda *x: packed(function(*map(floats, x))), [kind] * 3
    if name == "setp" and len(suffixes) == 3:
        return lambda x, y, p: FUNCTIONS[suffixes[1]](function(x, y), p), [kind, kind, "pred"]
    if "hi" in suffixes and name == "mul":
        return lambda x, y: (x.astype(f"{x.dtype.kind}8") * y >> 32).astype(x.dtype), [kind] * 2
    if "wide" in suffixes:
        wide = f"{kind[0]}{2 * int(kind[1:])}"
        return lambda *x: function(*(y.astype(DTYPES[wide]) for y in x)), [kind, kind, wide]
    assert function and "hi" not in suffixes, f"no such instruction yet: {name} {suffixes}"
    return function, {"shl": [kind, "u32"], "shr": [kind, "u32"], "selp": [kind, kind, "pred"]}.get(name, [kind] * 3)
