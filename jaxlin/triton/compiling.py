"""Compiling a call's kernels side by side. Left alone, jax-triton takes them one by one as JAX lowers each launch.

Tracing a pass notes its launches. When JAX first lowers a pass, each noted launch is compiled as a program of its own,
in a thread. jax-triton and jaxlib keep the kernels, and the real launches find them there.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxlin.kernels.plans import Arrays, Launch

_compiled: set[Hashable] = set()


class Together:
    """Passes that run if one of them does."""

    def __init__(self) -> None:
        self._passes: dict[Hashable, dict[Hashable, Callable[[], None]]] = {}

    def begin(self, name: Hashable, arrays: Arrays) -> dict[str, Any]:
        """The same operands of a pass. `vmap` and sharding trace it anew, and only the last trace is lowered."""
        self._passes[name] = {}
        return dict(zip(arrays, _compile_p.bind(*arrays.values(), together=self), strict=True))

    def note(self, name: Hashable, launch: Launch, capability: int, run: Callable[..., Any], *buffers: Any) -> None:
        """That pass calls `run` on these buffers. Their types and the launch's constants decide its kernel."""
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), buffers)
        constants = (x if key.isupper() else x == 1 for key, x in launch.scalars.items())  # Triton compiles a 1 in
        types = jax.tree.structure(shapes), *((x.dtype, x.ndim) for x in jax.tree.leaves(shapes))
        key = launch.kernel, capability, launch.warps, launch.stages, launch.ragged is None, *constants, *types
        self._passes[name][key] = functools.partial(_compile, run, shapes)

    def compile(self, platforms: Sequence[str]) -> None:
        if any(self._passes.values()):
            _check(platforms)
        launches = {key: job for jobs in self._passes.values() for key, job in jobs.items() if key not in _compiled}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda job: job(), reversed(launches.values())))  # the last is the slowest to compile
        _compiled.update(launches)


def _check(platforms: Sequence[str]) -> None:
    """The op chose the kernels while it was traced, when the inputs' place and an export's platforms are unknown."""
    if others := sorted(set(platforms) - {"cuda"}):
        raise ValueError(
            f"jaxlin: the kernels need an NVIDIA GPU, got a program for {' and '.join(others)}. The default "
            """implementation follows JAX's default device, not the inputs. Use implementation="xla"."""
        )


def _compile(launch: Callable[..., Any], shapes: tuple[Any, ...]) -> None:
    lowered = jax.jit(launch).trace(*shapes).lower(lowering_platforms=("cuda",))
    if jax.default_backend() == "gpu":  # to export, a program needs no more than its PTX
        lowered.compile()


def _lower(context: mlir.LoweringRuleContext, *arrays: Any, together: Together) -> Any:
    together.compile(context.platforms or context.module_context.platforms)
    return arrays


_compile_p = Primitive("jaxlin_compile")  # the identity
_compile_p.multiple_results = True
_compile_p.def_impl(lambda *arrays, together: arrays)
_compile_p.def_abstract_eval(lambda *arrays, together: arrays)
mlir.register_lowering(_compile_p, _lower)
