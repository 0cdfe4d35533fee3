import functools
import gc
import itertools

import backend  # noqa: F401
import combinations
import harness
import jax
import pytest

import jaxlin
from jaxlin.xla import chunks

TESTS_RUN = itertools.count(1)
KERNELS_ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "triton_portable")]


def pytest_addoption(parser):
    parser.addoption("--all-combinations", action="store_true", help="run every combination of each test's parameters")
    parser.addoption("--emulate", action="store_true", help="run the tests that need a GPU on an emulated H100")


@pytest.hookimpl(trylast=True)  # after -k, so that a case that is asked for runs
def pytest_collection_modifyitems(config, items):
    if not config.getoption("all_combinations"):
        left_out = set(combinations.left_out(items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs kernels on an NVIDIA GPU, and is skipped without one")
    for name in "pairs", "any_op", "on_kernels", "exhaustive":
        config.addinivalue_line("markers", f"{name}: see tests/combinations.py")


def pytest_runtest_setup(item):
    has_gpu = item.config.getoption("emulate") or jaxlin.default_implementation() == "triton"
    if item.get_closest_marker("gpu") and not has_gpu:
        pytest.skip("needs an NVIDIA GPU from sm_80 on")


@pytest.fixture(autouse=True)
def emulated(request, monkeypatch):
    if request.config.getoption("emulate") and request.node.get_closest_marker("gpu"):
        import emulator  # only now: it imports Triton

        emulator.install(monkeypatch)


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    import quick_types  # only now: it imports Triton

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quick_types.ours, "_patched", quick_types.patched)
        yield


@pytest.fixture(scope="module")
def short_chunks():
    """For tests that only pass through the XLA form. It then compiles in half the time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK", harness.sized(4, chunks.CHUNK))
        yield
    jax.clear_caches()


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

    from jaxlin.triton import compiling, patches  # noqa: F401

    results, cache, compile_ttir = [], {}, triton_lib.compile_ttir_inplace

    def record(*arguments):
        results.append(compile_ttir(*arguments))
        return results[-1]

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", record)
    monkeypatch.setattr(triton_lib.TritonFunction, "_kernel_cache", property(lambda _: cache))
    monkeypatch.setattr(compiling, "_compiled", set())
    return results
