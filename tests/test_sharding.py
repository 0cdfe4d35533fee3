"""Sharded arrays under plain `jit`, on automatic and explicit meshes, and across processes."""

import functools
import re
import socket
import subprocess
import sys
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_token_shift_mix as token_shift
from harness import SEQUENCES, assert_close, call, cotangents, differentiate, exact
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlin
from jaxlin import reference
from jaxlin.kernels.plans import Compute
from jaxlin.kernels.recurrences import RWKV6
from jaxlin.packing import Packing, pack
from jaxlin.triton import compiling, launch, ops, transforms

pytestmark = pytest.mark.usefixtures("short_chunks")
AUTO, EXPLICIT = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2
RESETS = np.random.default_rng(0).random((4, 24)) < 0.1
SMALL_TOKENS = np.random.default_rng(0).random((2, 4, 8), "float32")


@pytest.fixture(autouse=True)
def several_devices(monkeypatch):
    """The meshes here are of CPU devices, which JAX does not count on a machine with a GPU."""
    monkeypatch.setattr(jax, "device_count", lambda: 4)


def placed(kinds, spec, arrays):
    """The sequences sharded over a mesh of 2 x 2 CPU devices, and all else replicated."""
    mesh = jax.make_mesh((2, 2), ("x", "y"), kinds, devices=jax.devices("cpu"))
    timed = (*SEQUENCES, "x", "delta")
    return {name: jax.device_put(x, NamedSharding(mesh, spec if name in timed else P())) for name, x in arrays.items()}


def weighted(function, arrays, seeds):
    """`differentiate`, through a loss, so that the seeds need no sharding."""

    def loss(arrays):
        results = function(**arrays)
        return sum((x * seed).sum() for x, seed in zip(results, seeds, strict=True)), results

    gradients, (out, state) = jax.grad(loss, has_aux=True)(arrays)
    return {"out": out, "state": state} | {f"d{name}": x for name, x in gradients.items()}


def gathers(compiled):
    return re.findall(r"= (\S+) all-(?:gather|to-all)", compiled.as_text())


def small(sample):
    arrays = sample(T=24, K=16, V=8, lead=(4,), H=2, dtype="float32")
    return arrays | {"initial_state": arrays["initial_state"][0]}


@pytest.mark.parametrize(
    ("kinds", "implementation"),
    [(AUTO, "xla"), (EXPLICIT, "xla"), (EXPLICIT, "interpret")],
    ids=["auto-xla", "explicit-xla", "explicit-interpret"],
    indirect=["implementation"],
)
@pytest.mark.parametrize("spec", [P("x", None, "y"), P(None, ("x", "y")), P(None, "x", None, "y")], ids=str)
@pytest.mark.any_op
def test_any_sharding_gives_the_right_answer(sample, kinds, implementation, spec):
    arrays = small(sample)
    function = functools.partial(call, resets=RESETS, implementation=implementation)
    operands = placed(kinds, spec, arrays), cotangents(arrays)
    compiled = jax.jit(functools.partial(weighted, function)).lower(*operands).compile()
    got = compiled(*operands)
    assert_close(jax.device_get(got), exact(arrays, resets=RESETS), "float32")
    if spec == P("x", None, "y"):
        assert got["out"].sharding.is_equivalent_to(operands[0]["v"].sharding, 4)
        assert not [shape for shape in gathers(compiled) if ",24," in shape]


def test_a_mesh_with_both_kinds_of_axis():
    arrays = small(functools.partial(harness.sample, "rwkv6"))
    sharded = placed((AxisType.Explicit, AxisType.Auto), P("x", None, "y"), arrays)
    got = jax.jit(functools.partial(weighted, functools.partial(call, implementation="xla")))(
        sharded, cotangents(arrays)
    )
    assert_close(jax.device_get(got), exact(arrays), "float32")


@pytest.mark.any_op
def test_vmap_over_an_explicitly_sharded_axis(sample):
    arrays = small(sample)
    rows = {name: 0 if name in SEQUENCES else None for name in arrays}

    def function(**x):
        return jax.vmap(lambda y: call(**y, implementation="interpret"), (rows,))(x)

    operands = placed(EXPLICIT, P("x", None, "y"), arrays), cotangents(arrays)
    compiled = jax.jit(functools.partial(weighted, function)).lower(*operands).compile()
    assert_close(jax.device_get(compiled(*operands)), exact(arrays), "float32")
    assert not [shape for shape in gathers(compiled) if ",24," in shape]


@pytest.mark.parametrize("spec", [P(None, None, ("x", "y")), P(None, "x", "y")], ids=str)
def test_the_token_shift_on_an_explicit_mesh(spec):
    arrays, seeds = token_shift.sample(8, 8, 2, "float32")
    function = functools.partial(token_shift.stacked, "interpret")
    compiled = jax.jit(functools.partial(weighted, function)).lower(placed(EXPLICIT, spec, arrays), seeds).compile()
    want = jax.jit(functools.partial(differentiate, token_shift.by_definition))(arrays, seeds)
    assert_close(jax.device_get(compiled(placed(EXPLICIT, spec, arrays), seeds)), want, "float32")
    assert not [shape for shape in gathers(compiled) if "3,8,8]" in shape]


def scan_plans():
    """RWKV6's scan in the place of kernels, since the interpreter cannot run inside a partitioned call."""
    names = *RWKV6.sequences, "u"

    def results(*x):
        return reference.scan(RWKV6, dict(zip(names, x, strict=False)), x[5], Packing(*x[6:8]))

    def gradients(*x):
        return jax.vjp(lambda *y: results(*y, *x[6:8]), *x[:6])[1](x[8:])

    def plan(function, found, *more):
        operands = *names, "saved_state", "resets", "mask", *more
        return [Compute(name, lambda _, *x, n=n: function(*x)[n], operands) for n, name in enumerate(found)]

    return (
        lambda *_: [Compute("saved_state", lambda _, x: x, ("initial_state",)), *plan(results, ["out", "final_state"])],
        lambda _: plan(gradients, [f"d{name}" for name in (*names, "initial_state")], "dout", "dfinal_state"),
    )


@pytest.mark.parametrize("spec", [P("x", None, "y"), P("y", "x"), P(None, None, None, "x")], ids=str)
def test_partitioned_passes_give_the_right_answer(spec):
    def function(u, initial_state, **sequences):
        inputs, state = sequences | {"u": jax.lax.broadcast(u, (4,))}, jax.lax.broadcast(initial_state, (4,))
        op = transforms.Op(*scan_plans(), ("out",), "v", dict.fromkeys(ops.STATES, -3))
        packing, target = (
            pack({"resets": jnp.asarray(RESETS)}, None),
            jaxlin.device.Target("triton", harness.H100, None),
        )
        (out,), state = transforms.apply(op, inputs, state, packing, target)
        return out, state

    arrays = small(functools.partial(harness.sample, "rwkv6"))
    got = jax.jit(functools.partial(weighted, function))(placed(AUTO, spec, arrays), cotangents(arrays))
    assert_close(jax.device_get(got), exact(arrays, resets=RESETS), "float32")


@pytest.mark.parametrize("implementation", ["triton", "triton_portable"])
@pytest.mark.parametrize("kinds", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("op", [*harness.ARGUMENTS, "token_shift_mix"])
def test_kernels_see_only_their_devices_rows_and_heads(monkeypatch, op, kinds, implementation):
    """Each launch gives way to a sum of its operands, which a CPU can compile."""
    launches = []

    def stand_in(**arguments):
        buffers = [getattr(x, "base", x) for x in jax.tree.leaves(arguments, lambda x: hasattr(x, "block_shape"))]
        buffers = [x for x in buffers if hasattr(x, "ndim")]
        total = sum(x[...].astype("float32").sum() for x in buffers)
        for x in buffers:
            if isinstance(x, jax.Ref):
                x[...] = jnp.full(x.shape, total, x.dtype)
        launches.append(arguments.get("H") or arguments.get("C"))

    monkeypatch.setattr(launch.jt, "triton_call", stand_in)
    monkeypatch.setattr(compiling.Together, "note", lambda *_: None)
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: 90)
    if op == "token_shift_mix":
        arrays, function = (
            {"x": np.zeros((4, 1037, 6), "float32"), "mix": np.zeros((1, 6), "float32")},
            jaxlin.token_shift_mix,
        )
    else:
        arrays, function = harness.sample(op, T=1037, lead=(4,), H=6), call

    def loss(arrays):
        return harness.total(function(**arrays, implementation=implementation))

    compiled = jax.jit(jax.value_and_grad(loss)).lower(placed(kinds, P("x", None, "y"), arrays)).compile()
    assert not [shape for shape in gathers(compiled) if "1037" in shape]
    assert 3 in launches


def test_two_processes_split_time_between_them():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("two_processes.py"), address]
    processes = [subprocess.Popen([*command, str(n)]) for n in range(2)]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("implementation", ["xla", "interpret"], indirect=True)
@pytest.mark.parametrize("op", [*harness.ARGUMENTS, "token_shift_mix"])
@pytest.mark.any_op
def test_a_shard_map_over_one_of_two_explicit_axes(op, implementation):
    if op == "token_shift_mix":
        arrays, function = {"x": SMALL_TOKENS, "mix": SMALL_TOKENS[0, :1]}, jaxlin.token_shift_mix
    else:
        arrays, function = harness.sample(op, 4, 16, 8, "float32", (2,), 2), call
        del arrays["initial_state"]

    def loss(arrays, implementation):
        return sum((y**2).sum() for y in jax.tree.leaves(function(**arrays, **options, implementation=implementation)))

    options = {"segment_ids": np.arange(4) // 3}
    sharded, policy = placed(EXPLICIT, P("x", None, "y"), arrays), jax.checkpoint_policies.everything_saveable
    specs = {name: P(*x.sharding.spec[:1]) for name, x in sharded.items()}
    with jax.set_mesh(next(iter(sharded.values())).sharding.mesh):
        local = jax.checkpoint(loss, static_argnums=1, policy=policy) if op == "rwkv6" else loss
        total = jax.shard_map(
            lambda x: jax.lax.psum(local(x, implementation), "x"), in_specs=(specs,), out_specs=P(), axis_names={"x"}
        )
        compiled = jax.jit(jax.grad(total)).lower(sharded).compile()
    assert not [shape for shape in gathers(compiled) if "[1,4," in shape]
    assert_close(
        jax.device_get(compiled(sharded)), jax.jit(jax.grad(loss), static_argnums=1)(arrays, "reference"), "float32"
    )
