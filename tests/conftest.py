import functools
import gc
import itertools
import os

import harness
import jax
import pytest

import jaxlin

os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")  # hold no memory: the test processes share one GPU
gc.set_threshold(100_000)  # tracing and interpreting make many short-lived objects
jax.config.update("jax_num_cpu_devices", 8)
# Small inputs spend their time compiling. On a GPU, test what users run.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")

TESTS_RUN = itertools.count(1)
KERNELS_ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "triton_portable")]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs kernels on an NVIDIA GPU, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jaxlin.default_implementation() != "triton":
        pytest.skip("needs an NVIDIA GPU from sm_80 on")


@pytest.fixture(autouse=True)
def few_executables():
    """Each compiled program takes dozens of memory mappings, and Linux allows a process 65,530."""
    if next(TESTS_RUN) % 200 == 0:
        jax.clear_caches()
        gc.collect()


# Session scope runs the tests of one implementation together, so that a process reuses what it has compiled.
@pytest.fixture(scope="session", params=["reference", "xla", "interpret", *KERNELS_ON_GPU])
def implementation(request):
    return request.param


@pytest.fixture(scope="session", params=harness.ARGUMENTS)
def sample(request):
    """`harness.sample` for each recurrence in turn."""
    return functools.partial(harness.sample, request.param)


@pytest.fixture(params=["interpret", *KERNELS_ON_GPU])
def kernels(request):
    """The implementations that go through `custom_vjp`."""
    return request.param


@pytest.fixture(params=KERNELS_ON_GPU)
def gpu_kernels(request):
    return request.param


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that jax-triton compiles during a test."""
    from jax_triton import triton_lib  # only now: it is slow to import, and exists only on Linux

    from jaxlin.triton import compiling, mends  # noqa: F401

    results, cache, compile_ttir = [], {}, triton_lib.compile_ttir_inplace

    def record(*arguments):
        results.append(compile_ttir(*arguments))
        return results[-1]

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", record)
    monkeypatch.setattr(triton_lib.TritonFunction, "_kernel_cache", property(lambda _: cache))
    monkeypatch.setattr(compiling, "_compiled", set())
    return results
