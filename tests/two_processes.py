"""One of the two processes of test_sharding.py. Each has two CPU devices: time crosses processes, heads stay within."""

import functools
import sys

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import PartitionSpec as P

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
address, process = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
)

from harness import SEQUENCES, assert_close, call, cotangents, differentiate, exact, sample  # noqa: E402, it asks for a device

mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("time", "heads"))
ids = np.arange(40, dtype="int32") // 15
for op, implementation in ("rwkv7", "interpret"), ("retention", "xla"):
    arrays = sample(op, T=40, K=8, V=8, lead=(), H=2, dtype="float32")
    specs = {name: P("time", "heads") if name in SEQUENCES else P("heads") for name in arrays}

    @jax.shard_map(mesh=mesh, in_specs=(specs, P("time")), out_specs=(P("time", "heads"), P("heads")))
    def split(arrays, ids, implementation=implementation):
        return call(
            **arrays, segment_ids=ids, initial_segment_id=0, time_axis_name="time", implementation=implementation
        )

    step = jax.jit(functools.partial(differentiate, lambda split=split, **x: split(x, ids)))
    got = process_allgather(step(arrays, cotangents(arrays)), tiled=True)
    assert_close(got, exact(arrays, segment_ids=ids, initial_segment_id=0), "float32")
