"""Fast linear-recurrence kernels for JAX."""

from jaxlin.device import default_implementation
from jaxlin.ops.options import Implementation
from jaxlin.ops.rwkv7 import rwkv7

__all__ = ["Implementation", "default_implementation", "rwkv7"]
