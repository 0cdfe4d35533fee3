"""The kernels compile for each GPU, and fit it, on a machine without one."""

import functools
import itertools
import re
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import triton
from harness import ARGUMENTS, SEQUENCES, call, check, job, only, sample, total
from jax.sharding import PartitionSpec as P
from jax_triton import triton_lib
from triton._C.libtriton import ir, nvidia, passes

import jaxlin
from jaxlin import models
from jaxlin.kernels import retention_plans, rwkv_plans
from jaxlin.kernels.plans import GPU
from jaxlin.layers import rwkv7
from jaxlin.triton import interpreter

KB = 1024
SHARED_MEMORY = {80: 163 * KB, 89: 99 * KB, 90: 227 * KB, 100: 227 * KB, 120: 99 * KB}

# The largest widths that select each portable configuration. Where K takes one block, a scan loads more ahead.
WIDTHS = [(K, V, dtype) for K, V in ((32, 32), (64, 64), (128, 128), (256, 512)) for dtype in ("bfloat16", "float32")]
CONFIGURATIONS = [
    *{
        (op, plans.config(job(op, 200, *each, gpu=GPU(89, 128))), each[0] <= 64): (op, *each)
        for op, plans in {"rwkv7": rwkv_plans, "rwkv6": rwkv_plans, "retention": retention_plans}.items()
        for K, V, dtype in WIDTHS
        for each in [(K, K if op == "retention" else V, dtype)]
    }.values()
]


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: 90)


def shapes(op="rwkv7", K=64, V=64, dtype="bfloat16", log_w_dtype=None, T=200, rows=4):
    arrays = sample(op, 1, K, V, dtype, (), 2, log_w_dtype)
    del arrays["initial_state"]
    return {
        name: jax.ShapeDtypeStruct((rows, T, *x.shape[1:]) if name in SEQUENCES else x.shape, x.dtype)
        for name, x in arrays.items()
    }


def loss(arrays, mask=None, implementation=None):
    out, state = call(**arrays, mask=mask, implementation=implementation)
    return total((out**2, state))


def lower(function, *arguments):
    """Traced anew, since JAX's cache does not know that the GPU has changed."""
    return jax.jit(lambda *x: function(*x)).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def assemble(ptx, folder):
    """What ptxas reports. It refuses a target or an instruction that is newer than the PTX's version."""
    (folder / "kernel.ptx").write_text(ptx)
    target = re.search(r"\.target (\w+)", ptx)[1]
    tool = triton.knobs.nvidia.ptxas_blackwell if target.startswith("sm_1") else triton.knobs.nvidia.ptxas
    command = [tool.path, "-v", f"-arch={target}", "kernel.ptx"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def launches(text):
    return text.count(f"custom_call @{triton_lib.CUSTOM_CALL_TARGET_NAME}")


def laid_out(ttir, backend, options, target):
    """The compilation up to where shared memory is laid out, which takes a third of its time."""
    metadata, capability = {}, target.arch
    module = backend.make_ttgir(backend.make_ttir(ttir, metadata, options, capability), metadata, options, capability)
    manager = ir.pass_manager(module.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, options.ptx_version)
    manager.run(module, "shared memory")
    return triton_lib.CompilationResult("", module.get_entry_func_name(), module.get_int_attr("ttg.shared"), "", "")


@pytest.fixture
def layouts(monkeypatch, request):
    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", laid_out)
    return request.getfixturevalue("compiled")


def lower_portable(monkeypatch, capability, op, K, V, dtype):
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: capability)
    step = jax.grad(functools.partial(loss, implementation="triton_portable"))
    lower(step, shapes(op, K, V, dtype, "float32"), jax.ShapeDtypeStruct((4, 200), bool))


# sm_80 gets sm_89's products in more shared memory. Where K takes one block or the most, they need the most of it.
@pytest.mark.parametrize(
    ("op", "K", "V", "dtype"),
    only(
        CONFIGURATIONS,
        lambda op, K, V, dtype: K in (64 * (op != "rwkv7"), 256) and (dtype == "bfloat16") == (op != "rwkv6"),
    ),
)
def test_portable_configurations_fit_the_smallest_gpu(monkeypatch, layouts, op, K, V, dtype):
    lower_portable(monkeypatch, 89, op, K, V, dtype)
    assert len(layouts) >= 3
    assert 0 < max(kernel.shared_mem_bytes for kernel in layouts) <= SHARED_MEMORY[89]


@pytest.mark.parametrize(
    ("capability", "op"), only(itertools.product(SHARED_MEMORY, ARGUMENTS), lambda *x: x == (100, "rwkv6"))
)
def test_portable_kernels_compile_for_each_family_of_gpus(monkeypatch, compiled, tmp_path, capability, op):
    lower_portable(monkeypatch, capability, op, 64, 64, "bfloat16")
    assert len(compiled) >= 3
    assert max(kernel.shared_mem_bytes for kernel in compiled) <= SHARED_MEMORY[capability]
    assert f"sm_{capability}" in assemble(min((kernel.binary for kernel in compiled), key=len), tmp_path)


@pytest.mark.parametrize("capability", jaxlin.device.PTX_VERSIONS)
def test_each_known_gpu_gets_ptx_that_assembles_and_is_no_newer_than_it_needs(
    monkeypatch, compiled, tmp_path, capability
):
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: capability)
    lower(loss, shapes("retention", 8, 8, T=1))
    (kernel,) = compiled
    assert f"sm_{capability}" in assemble(kernel.binary, tmp_path)
    version = float(re.search(r"\.version (.*)", kernel.binary)[1])
    if version > 8:  # which every CUDA 12 takes
        older = 8.8 if version == 9 else version - 0.1
        text = kernel.binary.replace(f".version {version}", f".version {older:.1f}")
        with pytest.raises(subprocess.CalledProcessError):
            assemble(text, tmp_path)


def test_interpreting_beside_compiling(monkeypatch, hopper, compiled):
    inside, rewritten = threading.Event(), interpreter._rewritten

    def slowly(function):
        if not inside.is_set():
            inside.set()
            time.sleep(1)  # with triton.language patched
        return rewritten(function)

    monkeypatch.setattr(interpreter, "_rewritten", slowly)
    with ThreadPoolExecutor() as pool:
        interpreted = pool.submit(check, "interpret", sample("retention", 2, 16, 16, lead=(), H=1))
        assert inside.wait(60)
        assert launches(lower(loss, shapes(K=8, V=8, T=2))) == len(compiled) == 1
        interpreted.result()


def test_an_export_for_one_gpu_holds_the_kernels(hopper):
    allowed = [jax.export.DisabledSafetyCheck.custom_call("triton_kernel_call_ffi")]
    exported = jax.export.export(jax.jit(lambda x: loss(x)), platforms=["cuda"], disabled_checks=allowed)(shapes(T=1))
    assert launches(exported.mlir_module()) == 1


def test_both_passes_compile_at_once_and_only_what_runs(monkeypatch, hopper, compiled):
    record, both = triton_lib.compile_ttir_inplace, threading.Barrier(2, timeout=60)

    def meet(*arguments):
        both.wait()
        return record(*arguments)

    def squares(x, mix):
        return sum((y**2).sum() for y in jaxlin.token_shift_mix(x, mix)[0])

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", meet)
    x, mix = jax.ShapeDtypeStruct((3, 1, 24), "float32"), jax.ShapeDtypeStruct((1, 24), "float32")
    lower(jax.vmap(jax.grad(squares), (0, None)), x, mix)
    assert sorted(kernel.name for kernel in compiled) == ["token_shift_backward", "token_shift_forward"]


def test_a_launch_carries_no_text_for_debuggers(hopper):
    (escaped,) = re.findall(r'opaque = "(.*?)"', lower(loss, shapes(T=1)))
    text = re.sub(rb"\\(\\|..)", lambda m: m[1] if len(m[1]) == 1 else bytes.fromhex(m[1].decode()), escaped.encode())
    assert set(re.findall(rb"\.entry|\.loc\b|\.debug|tt\.func", zlib.decompress(text))) == {b".entry"}


def test_a_block_lowers_with_its_formulas_fused(monkeypatch, layouts):
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: 89)
    p = jax.eval_shape(lambda: rwkv7.init(jax.random.key(0), 128, 1, 2))
    x = jax.ShapeDtypeStruct((2, 200, 128), "bfloat16")
    lower(lambda p, x: rwkv7.block(p, x, x), p, x)
    assert [kernel.name for kernel in layouts].count("tokenwise") == 3


@pytest.mark.parametrize("capability", [89, 100])
@pytest.mark.parametrize(("T", "given", "packed"), [(1, False, False), (200, False, True), (200, True, False)])
def test_the_token_shift_is_one_launch_each_way(monkeypatch, capability, T, given, packed):
    def squares(x, mix, delta, mask):
        return sum((y**2).sum() for y in jaxlin.token_shift_mix(x, mix, delta=delta, mask=mask)[0])

    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: capability)
    x, mix = jax.ShapeDtypeStruct((2, T, 2000), "bfloat16"), jax.ShapeDtypeStruct((6, 2000), "bfloat16")
    mask = jax.ShapeDtypeStruct((2, T), bool) if packed else None
    assert launches(lower(jax.grad(squares, (0, 1)), x, mix, x if given else None, mask)) == 2


@pytest.mark.parametrize(
    ("op", "K", "V", "T", "last"),
    [
        *((op, 256, 512, 1, "step") for op in ARGUMENTS),
        ("rwkv7", 256, 16, 1024, "chain"),
        *(("retention", K, K, 1024, "chain") for K in (64, 128)),
    ],
)
def test_steps_and_stretches_fit_the_smallest_gpu(monkeypatch, layouts, op, K, V, T, last):
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: 89)
    text = lower(jax.grad(loss) if last == "chain" and op == "retention" else loss, shapes(op, K, V, T=T, rows=1))
    assert last in [kernel.name for kernel in layouts]
    assert T > 1 or launches(text) == 1
    assert max(kernel.shared_mem_bytes for kernel in layouts) <= SHARED_MEMORY[89]


@pytest.mark.parametrize("op", only(ARGUMENTS, "retention".__eq__))
def test_documents_fit_the_smallest_gpu(monkeypatch, layouts, op):
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: 89)
    arrays = shapes(op, 128, 128, "float32", "float32")
    arrays.pop("initial_state", None)
    lower(lambda x: call(**x, cu_seqlens=np.array([0, 9, 200])), arrays)
    assert 0 < max(kernel.shared_mem_bytes for kernel in layouts) <= SHARED_MEMORY[89]


@pytest.mark.parametrize("rows", only([1, 32, 64], lambda rows: rows == 64))
def test_a_decoding_step_fits_the_smallest_gpu(monkeypatch, layouts, rows):
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: 89)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    p = jax.eval_shape(lambda: models.init(jax.random.key(0), "rwkv7", vocabulary=8, width=2048, layers=1))
    state = jax.eval_shape(models.initial_state, p, np.zeros((rows, 1), "int32"))
    text = lower(lambda p, state: models.generate(p, None, 2, temperature=0, state=state), p, state)
    assert launches(text) == (8 if rows == 1 else 6)
    assert max(kernel.shared_mem_bytes for kernel in layouts) <= SHARED_MEMORY[89]


def test_training_on_one_token_lowers(hopper):
    assert launches(lower(jax.grad(loss), shapes("retention", T=1))) == 3


@pytest.fixture
def launches_in(monkeypatch, hopper):
    """Counts the launches that a function traces, without compiling them."""
    monkeypatch.setattr(jax, "device_count", lambda: 1)

    def count(jaxpr):
        inner = (x for each in jaxpr.eqns for x in jax.extend.core.jaxprs_in_params(each.params))
        return sum(each.primitive is triton_lib.triton_kernel_call_p for each in jaxpr.eqns) + sum(map(count, inner))

    return lambda function, *arguments: count(jax.make_jaxpr(lambda *x: function(*x))(*arguments).jaxpr)


def test_transformed_calls_make_one_launch_each_way_and_no_collective(launches_in):
    mesh = jax.sharding.AbstractMesh((2, 2), ("rows", "heads"), (jax.sharding.AxisType.Auto,) * 2)
    spec = P("rows", None, "heads")
    step = jax.shard_map(jax.vmap(jax.grad(loss)), mesh=mesh, in_specs=spec, out_specs=spec)
    assert launches_in(step, shapes()) == 2
    assert not re.search("all_gather|psum", str(jax.make_jaxpr(step)(shapes())))


def test_checkpoint_trades_saved_tiles_for_a_second_forward_pass(launches_in):
    def cost(transform):
        def model(arrays):
            def layer(v, _):
                return jaxlin.rwkv7(**arrays | {"v": v})[0], None

            return jax.lax.scan(transform(layer), arrays["v"], length=2)[0].sum()

        residuals = jax.eval_shape(lambda x: jax.vjp(model, x)[1], shapes())
        return launches_in(jax.grad(model), shapes()), sum(x.size for x in jax.tree.leaves(residuals))

    by_name = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("jaxlin"))
    plain, recomputed, named = cost(lambda layer: layer), cost(jax.checkpoint), cost(by_name)
    assert (plain[0], recomputed[0], named[0]) == (2, 3, 2)
    assert recomputed[1] < 0.6 * min(plain[1], named[1])


def test_compiling_leaves_nothing_to_report_at_exit():
    script = """
import jax, jaxlin
jaxlin.device.compute_capability = lambda: 90
x = jax.ShapeDtypeStruct((64, 1, 64), "bfloat16")
jax.jit(lambda x: jaxlin.rwkv6(x, x, x, log_w=x, u=x[0])).trace(x).lower(lowering_platforms=("cuda",))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr == ""
