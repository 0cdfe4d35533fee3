"""The Hopper kernels' PTX, run on the CPU by NumPy. It checks values and the order of accesses to shared memory.

It says nothing of speed, of the assembler, or of programs that run at the same time.
"""

import functools
import itertools
import threading

import jax
import numpy as np
from jax_triton import triton_lib

import jaxlin
from emulator.memory import Global
from emulator.warpgroup import Program, Warpgroup
from jaxlin.kernels.hopper import descriptors
from jaxlin.triton import compiling, interpreter, launch

_programs, _one_at_a_time = {}, threading.Lock()


def install(monkeypatch):
    """Make JAX's CPU an H100. The portable kernels go to Triton's interpreter."""
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: 90)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(compiling.Together, "note", lambda *_: None)
    monkeypatch.setattr(jax.lax, "empty", lambda shape, dtype: jax.numpy.full(shape, np.nan, dtype))
    monkeypatch.setattr(launch, "_launch", functools.partial(_launch, launch._launch))


def _launch(real, step, capability, reads, writes):
    if not step.kernel.is_gluon():
        return launch.vary_like(interpreter.interpret(step, reads, writes), reads)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (reads, writes))
    scalars = {name: x if name.isupper() else x == 1 for name, x in step.scalars.items()}
    key = step.kernel, str(scalars), str(jax.tree.map(lambda x: (x.dtype, x.ndim, step.ragged in x.shape[1:2]), shapes))

    def run(*arrays):
        with _one_at_a_time, np.errstate(all="ignore"):
            if key not in _programs:  # only now, since JAX traces some launches that it never runs
                _programs[key] = Program(_ptx(functools.partial(real, step, capability), shapes))
            return _run(_programs[key], step, *jax.tree.map(np.asarray, arrays))

    return launch.vary_like(jax.pure_callback(run, shapes[1], reads, writes), reads)


def _ptx(function, shapes):
    found, library = [], triton_lib.triton_kernel_call_lib
    make, cache = library.TritonKernel, triton_lib.TritonFunction._kernel_cache
    library.TritonKernel = lambda *arguments: found.append(arguments[4]) or make(*arguments)
    triton_lib.TritonFunction._kernel_cache = property(lambda _: {})
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",))
    finally:
        library.TritonKernel, triton_lib.TritonFunction._kernel_cache = make, cache
    return found[0]


def _run(program, step, reads, writes):
    memory, parameters = Global(jax.tree.leaves((reads, writes))), []
    places = jax.tree.unflatten(jax.tree.structure((reads, writes)), range(len(memory.arrays)))
    for name in step.kernel.arg_names:
        for n in jax.tree.leaves((places[0] | places[1]).get(name)):
            if "_ptr" in name:
                parameters.append(memory.starts[n])
            else:
                x = memory.arrays[n]
                sizes, strides, *_ = memory.forms[n] = descriptors.form(x.shape, x.itemsize, step.ragged)
                parameters += [n, *sizes, *strides]
        if name.islower() and step.scalars.get(name, 1) != 1:
            parameters.append(step.scalars[name])
    for place in itertools.product(*map(range, step.grid[::-1])):
        Warpgroup(program, memory, parameters, place[::-1], step.grid).run()
    return jax.tree.map(lambda n: memory.arrays[n], places[1])
