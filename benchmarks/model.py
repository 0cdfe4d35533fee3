"""A whole RWKV7 model: a training step, on jaxlin's recurrence and on jax-linear-attention's, or inference."""

import argparse
import collections
import functools
import importlib.util
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import jaxlin
from benchmarks import figures
from benchmarks.libraries import jla_rwkv7
from benchmarks.timing import Contender, milliseconds
from examples import train
from jaxlin import models

VOCABULARY, B, T = 65536, 4, 4096
DECODING_BATCHES, DECODING_STEPS, PROMPT = (1, 32, 512), 128, 1024
OPTIMISER = models.adamw(3e-4)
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


def fresh(width: int, layers: int) -> Any:
    return models.init(jax.random.key(0), "rwkv7", vocabulary=VOCABULARY, width=width, layers=layers)


def training(name: str, op: Callable[..., Any], width: int, layers: int) -> list[figures.Figure]:
    jax.clear_caches()  # which hold the blocks as last traced
    model, losses = fresh(width, layers), []
    moments, tokens = OPTIMISER.init(model), jax.random.randint(jax.random.key(1), (B, T + 1), 0, VOCABULARY)
    with mock.patch.object(jaxlin, "rwkv7", op):
        start = time.perf_counter()
        step = train.make_step(OPTIMISER, None).lower(model, moments, tokens, None).compile()
        print(f"{name}: compiled in {time.perf_counter() - start:.1f} s")

    def call() -> jax.Array:
        nonlocal model, moments
        model, moments, loss = step(model, moments, tokens, None)
        losses.append(loss)
        return loss

    contender = Contender(call, jax.block_until_ready)
    ms, kernels = milliseconds(contender), kernel_milliseconds(contender)
    peak = step.memory_analysis().peak_memory_in_bytes / 2**30
    print(f"  {ms:.1f} ms, {B * T / ms * 1e3:,.0f} tokens a second, {peak:.1f} GiB, tenth loss {losses[9]:.3f}")
    parts = dict.fromkeys(PARTS, 0.0)
    for kernel, each in kernels.items():
        parts[next(part for part, pattern in PARTS.items() if re.search(pattern, kernel))] += each
    for part, total in parts.items():
        print(f"  {part:16}{total:8.1f} ms")
    row = jax.devices()[0].device_kind, "model", f"{layers} x {width}", name
    return [figures.Figure(*row, "jaxlin", ms), figures.Figure(*row, "memory", peak)]


def inference(width: int, layers: int) -> list[figures.Figure]:
    """On bfloat16 weights, loaded from a file that the system has cached. Decoding is greedy."""
    with tempfile.TemporaryDirectory() as folder:
        models.save(
            {name: x.astype("bfloat16") for name, x in fresh(width, layers).items()}, Path(folder, "a.safetensors")
        )
        start = time.perf_counter()
        model = models.load(folder)
        times = {"load": (time.perf_counter() - start) * 1e3}
    print(f"load: {times['load']:.0f} ms")

    def timed(name: str, rows: int, length: int, steps: int) -> None:
        prompts = jax.random.randint(jax.random.key(1), (rows, length), 0, VOCABULARY)
        call = functools.partial(models.generate, model, prompts, steps, temperature=0)
        times[name] = milliseconds(Contender(call, jax.block_until_ready))
        print(f"{name}: {times[name]:.1f} ms, {rows * (steps or length) / times[name] * 1e3:,.0f} tokens a second")

    timed(f"prefill of {PROMPT}", 1, PROMPT, 0)
    for rows in DECODING_BATCHES:
        timed(f"{DECODING_STEPS} steps at B={rows}", rows, 1, DECODING_STEPS)
    row = jax.devices()[0].device_kind, "inference", f"{layers} x {width}"
    return [figures.Figure(*row, name, "jaxlin", ms) for name, ms in times.items()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("--inference", action="store_true", help="time load, prefill and generate, not training")
    parser.add_argument("--layers", type=int, help="12 for training and 24 for inference by default")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--write", action="store_true", help="put the figures in docs/figures.csv")
    arguments = parser.parse_args()
    sizes = arguments.width, arguments.layers or (24 if arguments.inference else 12)
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmarks need a GPU, and JAX runs on {jax.default_backend()}.")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {sizes[1]} layers of width {sizes[0]}")
    if arguments.inference:
        found = inference(*sizes)
    else:
        found = training("jaxlin", jaxlin.rwkv7, *sizes)
        with mock.patch("jaxlin.ops.tokenwise.WIDEST_HEAD", 0):
            found += training("nothing fused", jaxlin.rwkv7, *sizes)
        if importlib.util.find_spec("jla"):
            found += training("jla's recurrence", jla_rwkv7, *sizes)
    if arguments.write:
        figures.write(found)


if __name__ == "__main__":
    main()
