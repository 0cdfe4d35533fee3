"""Patches to jax-triton and Gluon, made as this module is imported. docs/hopper.md lists them."""

import atexit
import functools
import inspect
import re
from collections.abc import Callable
from importlib.metadata import distributions
from typing import Any, NoReturn

import jaxlib
from jax.interpreters import partial_eval
from jax_triton.triton_lib import triton_kernel_call_lib, triton_kernel_call_p
from triton.experimental.gluon.language import _semantic

# jax-triton 0.4.1 registers a rule that JAX 0.12 calls with one argument more. This one means the same.
if list(inspect.signature(partial_eval.dce_rules[triton_kernel_call_p]).parameters) == ["used_outs", "eqn"]:
    partial_eval.dce_rules[triton_kernel_call_p] = lambda *args: ([True] * len(args[-1].invars), args[-1])


def _lean(
    make: Callable[..., Any], name: str, warps: int, ctas: int, shared: int, ptx: str, ir: str, *rest: Any
) -> Any:
    """jaxlib copies and hashes a kernel's text on every call. Of jaxlin's, drop the two thirds for debuggers."""
    if "jaxlin/kernels/" in ptx:
        ptx, ir = re.sub(r"(?m)^\s*\.(loc|file)\s.*\n", "", ptx.partition("\t.section\t.debug")[0]), ""
    return make(name, warps, ctas, shared, ptx, ir, *rest)


def _no_plugin(*_: Any) -> NoReturn:
    """jaxlib ignores a plugin of another release, and jax-triton then meets a missing attribute."""
    plugins = {cuda: each for cuda in ("cuda12", "cuda13") for each in distributions(name=f"jax-{cuda}-plugin")}
    found = " and ".join(f"jax-{cuda}-plugin {each.version}" for cuda, each in plugins.items()) or "none"
    raise RuntimeError(
        f"jaxlin's kernels need JAX's CUDA plugin in the same release as jaxlib, {jaxlib.__version__}, got {found}. "
        f'Run pip install "jax[{max(plugins, default="cuda13")}]=={jaxlib.__version__}", or use implementation="xla".'
    )


if hasattr(triton_kernel_call_lib, "TritonKernel"):  # it comes with JAX's CUDA plugin
    triton_kernel_call_lib.TritonKernel = functools.partial(_lean, triton_kernel_call_lib.TritonKernel)
else:  # the interpreter needs no plugin, so fail only when a kernel is built for a GPU
    triton_kernel_call_lib.TritonKernel = _no_plugin


@atexit.register
def _release_gluon() -> None:
    """Drop Gluon's references to its builder, which outlive shutdown once jax-triton has compiled a Gluon kernel.

    Triton's bindings would otherwise print two dozen lines of "nanobind: leaked ..." as the process ends.
    """
    vars(_semantic).pop("GluonOpBuilder")
    _semantic.GluonSemantic.__annotations__ = _semantic.GluonSemantic.__init__.__annotations__ = {}
