"""Fast linear-recurrence kernels for JAX."""

from jaxlin.device import default_implementation
from jaxlin.ops.rwkv7 import rwkv7

__all__ = ["default_implementation", "rwkv7"]
