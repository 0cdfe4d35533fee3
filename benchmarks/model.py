"""A whole training step of the model in examples/train.py, on jaxlin's recurrence and on jax-linear-attention's."""

import argparse
import collections
import importlib.util
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import optax

import jaxlin
from benchmarks import figures
from benchmarks.libraries import jla_rwkv7
from benchmarks.timing import Contender, milliseconds
from examples import train

WIDTH, VOCABULARY, B, T = 2048, 65536, 4, 4096
OPTIMISER = optax.adamw(3e-4)
PARTS = {  # by the names of their kernels
    "recurrence": "rwkv7_|mosaic",
    "token shift": "token_shift",
    "fused formulas": "tokenwise",
    "matrix products": "nvjet|gemm|cublas|cutlass",
    "the rest": "",
}


def kernel_milliseconds(contender: Contender) -> collections.Counter[str]:
    """Each kernel's time on the GPU in one call."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            contender.wait(contender.call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times: Any = collections.Counter()
    streams = (line for plane in profile.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name)
    for event in (event for stream in streams for event in stream.events):
        times[event.name] += event.duration_ns / 1e6
    return times


def lower(op: Callable[..., Any], layers: int) -> jax.stages.Lowered:
    model = jax.eval_shape(lambda: train.initialise(WIDTH, layers, VOCABULARY))
    arguments = model, jax.eval_shape(OPTIMISER.init, model), jax.ShapeDtypeStruct((B, T + 1), "int32"), None
    with mock.patch.object(jaxlin, "rwkv7", op):
        return train.make_step(OPTIMISER, None).lower(*arguments)


def measure(name: str, step: Any, layers: int) -> list[figures.Figure]:
    model, losses = train.initialise(WIDTH, layers, VOCABULARY), []
    moments, tokens = OPTIMISER.init(model), jax.random.randint(jax.random.key(1), (B, T + 1), 0, VOCABULARY)

    def call() -> jax.Array:
        nonlocal model, moments
        model, moments, loss = step(model, moments, tokens, None)
        losses.append(loss)
        return loss

    contender = Contender(call, jax.block_until_ready)
    time, kernels = milliseconds(contender), kernel_milliseconds(contender)
    peak = step.memory_analysis().peak_memory_in_bytes / 2**30
    print(
        f"{name}: {time:.1f} ms, {B * T / time * 1e3:,.0f} tokens a second, {peak:.1f} GiB, tenth loss {losses[9]:.3f}"
    )
    parts = dict.fromkeys(PARTS, 0.0)
    for kernel, each in kernels.items():
        parts[next(part for part, pattern in PARTS.items() if re.search(pattern, kernel))] += each
    for part, total in parts.items():
        print(f"  {part:16}{total:8.1f} ms")
    row = jax.devices()[0].device_kind, "model", f"{layers} layers", name
    return [figures.Figure(*row, "jaxlin", time), figures.Figure(*row, "memory", peak)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--write", action="store_true", help="put the figures in docs/figures.csv")
    arguments = parser.parse_args()
    layers = arguments.layers
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmarks need a GPU, and JAX runs on {jax.default_backend()}.")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {layers} layers of width {WIDTH}, B={B} T={T}")
    found = measure("jaxlin", lower(jaxlin.rwkv7, layers).compile(), layers)
    with mock.patch("jaxlin.ops.tokenwise.WIDEST_HEAD", 0):
        found += measure("nothing fused", lower(jaxlin.rwkv7, layers).compile(), layers)
    if importlib.util.find_spec("jla"):
        found += measure("jla's recurrence", lower(jla_rwkv7, layers).compile(), layers)
    if arguments.write:
        figures.write(found)


if __name__ == "__main__":
    main()
