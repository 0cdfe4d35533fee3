"""The Hopper kernels without a GPU: their values in the emulator, their resources, and what they assume of Triton."""

import re
import subprocess

import emulator
import harness
import numpy as np
import pytest
import triton
from test_lowering import KB, SHARED_MEMORY, assemble

import jaxlin
from jaxlin.kernels.hopper.ptx import FIRST_TILE

TWO_A_MULTIPROCESSOR = 113 * KB

# An op, T, H, K, the dtypes and the packing, on a GPU of so many multiprocessors. Then the most bytes that each of its
# kernels may spill. Spills decide the speed, so raise a limit only after timing the benchmark.
CASES = {
    "rwkv7 in stretches": (
        ("rwkv7", 780, 1, 64, "bfloat16", "bfloat16", None, 132),
        {"rwkv7_summary": 360, "rwkv7_forward": 180, "rwkv7_backward": 340},
    ),
    "rwkv7 in legs": (
        ("rwkv7", 1030, 3, 40, "float16", "float32", "resets", 1),
        {"rwkv7_forward": 310, "rwkv7_backward": 680},
    ),
    "wide rwkv7": (
        ("rwkv7", 190, 1, 128, "float16", "float32", "resets", 132),
        {"rwkv7_wide_forward": 310, "rwkv7_wide_backward": 700},
    ),
    "rwkv6 in stretches": (
        ("rwkv6", 780, 1, 64, "bfloat16", "float32", None, 132),
        {"rwkv6_summary": 0, "rwkv6_forward": 64, "rwkv6_backward": 80},
    ),
    "wide rwkv6": (
        ("rwkv6", 130, 1, 72, "float16", "float16", "cu_seqlens", 132),
        {"rwkv6_forward": 64, "rwkv6_backward": 56},
    ),
}


def assert_descriptors_are_where_the_ptx_looks(kernel):
    """`addresses` names a kernel's parameters by number, so Triton must keep their names, forms and order."""
    descriptors = re.findall(rf"\.param \.align 64 \.b8 ({kernel.name}_param_\d+)\[128\]", kernel.binary)
    named = set(re.findall(rf"mov\.u64 \S+, ({kernel.name}_param_\d+);", kernel.binary))
    assert descriptors[0] == f"{kernel.name}_param_0"
    assert named == set(descriptors)


def assert_tiles_start_where_the_ptx_looks(folder):
    """The emulator has shown that Triton puts them first in dynamic shared memory. This is what comes before that."""
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", "elf.o"], cwd=folder, text=True)
    assert f" SHARED:{FIRST_TILE} " in usage


@pytest.mark.parametrize(
    ("sizes", "spills"),
    [
        pytest.param(*x, id=name, marks=[pytest.mark.exhaustive] * (name == "rwkv7 in legs"))
        for name, x in CASES.items()
    ],
)
def test_values_resources_and_assumptions(monkeypatch, compiled, tmp_path, sizes, spills):
    op, T, H, K, dtype, log_w_dtype, packing, multiprocessors = sizes
    emulator.install(monkeypatch)
    monkeypatch.setattr(emulator, "_programs", {})
    monkeypatch.setattr(jaxlin.device, "multiprocessors", lambda: multiprocessors)
    arrays, t = harness.with_careful_chunks(harness.sample(op, T, K, K, dtype, (), H, log_w_dtype)), np.arange(T)
    arrays["log_w"][[130 % T, 270 % T], 0] = -7  # a harsh chunk, and a harsh careful one
    packings = {"resets": t % 400 == 40, "cu_seqlens": np.array([1, 20, 129])}
    dout, dstate = harness.cotangents(arrays)
    seeds = dout, np.stack([dstate, -dstate]) if packing == "cu_seqlens" else dstate
    harness.check("triton", arrays, seeds, **{packing: packings[packing], "mask": t % 300 != 3} if packing else {})

    assert {kernel.name for kernel in compiled} == spills.keys()
    for kernel in compiled:
        report = assemble(kernel.binary, tmp_path)
        assert kernel.shared_mem_bytes <= (SHARED_MEMORY[90] if "wide" in kernel.name else TWO_A_MULTIPROCESSOR)
        assert "serialized" not in report  # too many live registers make every matrix product wait
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= spills[kernel.name], kernel.name
        assert_descriptors_are_where_the_ptx_looks(kernel)
        assert_tiles_start_where_the_ptx_looks(tmp_path)
