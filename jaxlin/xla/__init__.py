"""The chunked algorithms in `jax.numpy`, for any device. JAX differentiates them."""

from jaxlin.kernels.recurrences import RETENTION, RWKV6, RWKV7
from jaxlin.xla import retention, rwkv6, rwkv7
from jaxlin.xla.token_shift import token_shift_mix

__all__ = ["FORMS", "token_shift_mix"]

FORMS = {RWKV7: rwkv7.rwkv7, RWKV6: rwkv6.rwkv6, RETENTION: retention.retention}
