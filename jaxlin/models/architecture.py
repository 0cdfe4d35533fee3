"""Which parameters make a model, and reading a model's kind and sizes from theirs."""

import functools
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxlin.layers import parameters, rwkv6, rwkv7
from jaxlin.layers.parameters import Layout, Shape, Shapes

KINDS = {"rwkv7": rwkv7, "rwkv6": rwkv6}
OUTSIDE_BLOCKS = {"emb.weight": "V H*N", "ln_out.weight": "H*N", "ln_out.bias": "H*N", "head.weight": "V H*N"}
TIME_STATE = "att.time_state"  # a tuned state, [H, V, K]
# Other architectures, by a name that only they have.
LACKED = {r"\.s_emb": "RWKV7 with DeepEmbed", r"\.time_mix_k$": "RWKV4 or RWKV5"}


class Architecture(NamedTuple):
    kind: ModuleType  # the module of its blocks
    layers: int
    shapes: dict[str, Shape]  # of each parameter, with vectors as [C]


def is_only_tuning(entries: Any) -> bool:
    """Whether these are tuned states or LoRA pairs, without their model."""
    endings = TIME_STATE, ".lora_a", ".lora_b"
    return isinstance(entries, Mapping) and bool(entries) and all(name.endswith(endings) for name in entries)


def is_projection(name: str, shape: Shape) -> bool:
    """Whether this is one of the large matrices, [out, in]."""
    return name.endswith(".weight") and len(shape) == 2


def is_matrix(name: str, shape: Shape) -> bool:
    """Whether this is a projection, or one of an RWKV7 block's low-rank pairs."""
    return is_projection(name, shape) or re.search(r"att\.[wavg][12]$", name) is not None


def block[T](entries: Mapping[str, T], layer: int) -> dict[str, T]:
    prefix = f"blocks.{layer}."
    return {name.removeprefix(prefix): x for name, x in entries.items() if name.startswith(prefix)}


def of(subject: str, model: Any) -> Architecture:
    """That of a model's parameters, which it checks. `subject` starts each error."""
    if not isinstance(model, Mapping) or not all(hasattr(x, "shape") for x in model.values()):
        raise TypeError(f"{subject}: parameters must be a flat dict of arrays, as models.load and models.init return.")
    found = _remembered(subject, tuple((name, x.shape) for name, x in model.items()))
    for name, x in model.items():
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"{subject}: {name} must be floating, got {x.dtype}. Quantised weights are not supported.")
        if x.shape != found.shapes[name]:
            raise ValueError(f"{subject}: {name} must have shape {found.shapes[name]}, got {x.shape}.")
    return found


@functools.lru_cache(16)  # streaming calls `generate` for every few tokens
def _remembered(subject: str, shapes: tuple[tuple[str, Shape], ...]) -> Architecture:
    return described(subject, dict(shapes))


def check_known(subject: str, shapes: Shapes) -> None:
    for pattern, what in LACKED.items():
        if name := next((name for name in shapes if re.search(pattern, name)), None):
            raise ValueError(f"{subject}: {name} belongs to {what}, an architecture that jaxlin lacks.")


def described(subject: str, shapes: Shapes) -> Architecture:
    """The architecture that parameters of these names and shapes make."""
    check_known(subject, shapes)
    kind = next((kind for kind in KINDS.values() if f"blocks.0.{kind.HEADS}" in shapes), None)
    if kind is None:
        marks = " or ".join(f"blocks.0.{kind.HEADS}" for kind in KINDS.values())
        hint = "Join tuned parameters to their model with |." if is_only_tuning(shapes) else ""
        raise ValueError(
            f"{subject}: expected an RWKV7 or RWKV6 model, which has {marks}, got {list(shapes)[:3]}... {hint}".strip()
        )
    layers = len({name.split(".")[1] for name in shapes if name.startswith("blocks.")})
    layouts = {f"blocks.{n}.": _with_tuning(kind.layout(n), block(shapes, n)) for n in range(layers)}
    layouts[""] = OUTSIDE_BLOCKS
    wanted = [prefix + name for prefix, layout in layouts.items() for name in layout]
    parameters.check_names(f"{subject}: the model", wanted, shapes, "", parameters.OTHER_ARCHITECTURE)

    sizes, fitted = dict(zip("HN", shapes[f"blocks.0.{kind.HEADS}"][-2:], strict=False)), dict[str, Shape]()
    for prefix, layout in layouts.items():
        own = parameters.fitted(subject, layout, {name: shapes[prefix + name] for name in layout}, prefix, sizes)
        fitted |= {prefix + name: shape for name, shape in own.items()}
    return Architecture(kind, layers, fitted)


def _with_tuning(layout: Layout, shapes: Shapes) -> Layout:
    """A block's layout, with the tuned state and the LoRA pairs that it has."""
    tuning = {TIME_STATE: "H N N"} if TIME_STATE in shapes else {}
    for name, axes in layout.items():
        stem = name.removesuffix(".weight")
        if stem != name and " " in axes and (f"{stem}.lora_a" in shapes or f"{stem}.lora_b" in shapes):
            (rows, columns), rank = axes.split(), f"{stem.replace('.', '_')}_rank"
            tuning |= {f"{stem}.lora_a": f"{rank} {columns}", f"{stem}.lora_b": f"{rows} {rank}"}
    return layout | tuning
