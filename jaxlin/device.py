"""What the device in use can run."""

from typing import Literal, NamedTuple

import jax

from jaxlin.kernels.plans import GPU

NO_GPU = 0  # as a compute capability; kernels launched on it are interpreted
IN_JAX = ("xla", "reference")  # the implementations that are no kernels

# The compute capabilities that Triton builds for with tensor cores, each with the oldest PTX that will do. XLA
# assembles it with its own ptxas, which may be older than Triton's.
PTX_VERSIONS = {80: 80, 86: 80, 87: 80, 89: 80, 90: 80, 100: 86, 103: 88, 107: 94, 110: 90, 120: 87, 121: 88}


class Target(NamedTuple):
    """Where and how an op runs."""

    implementation: str
    gpu: GPU
    time_axis_name: str | None

    @property
    def in_jax(self) -> bool:
        return self.implementation in IN_JAX


def default_device() -> jax.Device:
    """The device that JAX computes on, which `jax.default_device` can change."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def compute_capability() -> int:
    """90 for an H100, 75 for a T4, and NO_GPU for anything but an NVIDIA GPU."""
    device = default_device()
    return int(device.compute_capability.replace(".", "")) if "cuda" in device.client.platform_version else NO_GPU


def multiprocessors() -> int:
    """The GPU's. Without one, an H100's, so that the interpreter launches what that would."""
    return getattr(default_device(), "core_count", 132)


def default_implementation() -> Literal["triton", "xla"]:
    """What `implementation=None` runs: "triton" on the NVIDIA GPUs from sm_80 on that Triton knows, or else "xla".

    >>> with jax.default_device("cpu"):
    ...     jaxlin.default_implementation()
    'xla'
    """
    return "triton" if compute_capability() in PTX_VERSIONS else "xla"
