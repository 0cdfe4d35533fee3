"""JAX's settings for the suite. Some must be made before anything asks for a device."""

import gc
import os

import jax

os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")  # hold no memory: the test processes share one GPU
gc.set_threshold(100_000)  # tracing and interpreting make many short-lived objects
jax.config.update("jax_num_cpu_devices", 8)
# Small inputs spend their time compiling. On a GPU, test what users run.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
