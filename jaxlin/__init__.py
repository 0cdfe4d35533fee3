"""Fast linear-recurrence kernels for JAX."""

from jaxlin.device import default_implementation
from jaxlin.ops.gated import gated_delta_rule, gla
from jaxlin.ops.options import Implementation
from jaxlin.ops.retention import retention, retnet_log_gamma
from jaxlin.ops.rwkv6 import rwkv6
from jaxlin.ops.rwkv7 import rwkv7
from jaxlin.ops.token_shift_mix import token_shift_mix

__all__ = [
    "Implementation",
    "default_implementation",
    "gated_delta_rule",
    "gla",
    "retention",
    "retnet_log_gamma",
    "rwkv6",
    "rwkv7",
    "token_shift_mix",
]
