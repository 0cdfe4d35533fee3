"""Every kernel at ragged sizes, under NVIDIA's compute-sanitizer. Run as a script, this launches one case."""

import functools
import os
import shutil
import subprocess
import sys

import harness
import jax
import numpy as np
import pytest
import test_formulas as formulas
import test_token_shift_mix as shift

import jaxlin
from jaxlin import models

KERNELS = "rwkv|retention|token_shift|tokenwise|chain|step|few_row|norm_and_shift"


def recurrence(implementation, op, T, K, V, dtype="bfloat16", rows=1, multiprocessors=132):
    """Packed, with every form of chunk. T = 777 is cut into stretches, and 1030 into legs on a small GPU."""
    jaxlin.device.multiprocessors = lambda: multiprocessors
    arrays, t = harness.with_careful_chunks(harness.sample(op, T, K, V, dtype, (rows,), 3)), np.arange(T)
    if "log_w" in arrays:
        arrays["log_w"][:, 70::500] = -7
    options = {"resets": t % 50 == 40, "mask": t % 90 != 3}
    if T < 9:
        return harness.call(**arrays, **options, implementation=implementation)
    return harness.run(implementation, arrays, **options)


def replaying(T):
    """Without packing, retention's gradients share a launch."""
    arrays = harness.sample("retention", T, 40, 40, lead=(1,))
    del arrays["initial_state"]
    return harness.run("triton", arrays)


def documents(implementation, op, K):
    """Traced borders that are no borders."""
    arrays = harness.sample(op, 150, K, K)
    arrays["initial_state"] = dstate = np.stack([arrays["initial_state"]] * 4, 1)
    borders = np.array([[-9, 3, 1, 70, 999], [0, 0, 149, 150, 150]])
    return harness.run(implementation, arrays, (harness.cotangents(arrays)[0], dstate), cu_seqlens=borders)


def decoding(rows):
    p = models.init(jax.random.key(0), "rwkv7", vocabulary=8, width=72, layers=2, head_size=24, ranks={"w": 5})
    return models.generate(p, np.ones((rows, 1), "int32"), 2, temperature=0)[1].hidden


def token_shift(delta):
    function = functools.partial(shift.stacked, "triton", resets=shift.RESETS, mask=shift.MASK)
    return jax.jit(functools.partial(harness.differentiate, function))(*shift.sample(delta=delta))


def formula(name, *counts):
    return formulas.run(name, "triton", *formulas.arguments(*counts, (2, 17, 20, 40), "bfloat16"))


CASES = {
    "rwkv7": [
        (recurrence, "triton", "rwkv7", 777, 40, 24, "float16"),
        (recurrence, "triton", "rwkv7", 1030, 64, 64, "bfloat16", 1, 1),
    ],
    "rwkv7-wide": [
        (recurrence, "triton", "rwkv7", 1030, 72, 120, "bfloat16", 1, 2),
        (recurrence, "triton", "rwkv7", 777, 72, 120),
    ],
    "rwkv6": [
        (recurrence, "triton", "rwkv6", 777, 72, 24, "float16"),
        (recurrence, "triton", "rwkv6", 1030, 64, 64, "bfloat16", 1, 1),
    ],
    "portable": [(recurrence, "triton_portable", op, 777, 50, 70) for op in ("rwkv7", "rwkv6")],
    "portable-wide": [(recurrence, "triton_portable", op, 130, 70, 130) for op in ("rwkv7", "rwkv6")],
    "retention": [
        *((recurrence, "triton", "retention", 777, K, V) for K, V in ((20, 20), (100, 120))),
        *((replaying, T) for T in (70, 777)),
    ],
    "documents": [(documents, name, op, 40) for name, op in (("triton", "rwkv7"), ("triton_portable", "rwkv6"))],
    "decoding": [(decoding, rows) for rows in (1, 3)],
    "small": [
        *((recurrence, "triton", op, 3, 50, 70) for op in harness.ARGUMENTS),
        *((token_shift, delta) for delta in (False, True)),
        *((formula, *each) for each in formulas.FORMULAS),
    ],
}


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("case", CASES)
def test_the_sanitizer_finds_nothing(tool, case):
    options = "--tool", tool, "--error-exitcode", "1", "--kernel-name", f"regex={KERNELS}", "--print-limit", "10"
    command = ["compute-sanitizer", *options, "--report-api-errors", "no", sys.executable, __file__, case]
    serial = {"XLA_FLAGS": "--xla_gpu_force_compilation_parallelism=1 --xla_gpu_autotune_level=0"}
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | serial, timeout=300)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert "finite" in result.stdout
    assert " 0 errors" in result.stdout or " 0 hazards" in result.stdout, result.stdout[-6000:]


if __name__ == "__main__":
    results = [function(*arguments) for function, *arguments in CASES[sys.argv[1]]]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(jax.device_get(results)))
    print("finite")
