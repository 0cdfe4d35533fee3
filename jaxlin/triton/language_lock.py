"""The interpreter patches triton.language for the whole process, so no thread may compile while it runs."""

import contextlib
import threading
from collections.abc import Iterator

from jax_triton.triton_lib import TritonFunction

_changed = threading.Condition()
_compilers = 0


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """For interpreting: wait for the compilers, and keep out all other threads."""
    with _changed:
        _changed.wait_for(lambda: _compilers == 0)
        yield


@contextlib.contextmanager
def _shared() -> Iterator[None]:
    """For compiling, which any number of threads may do at once."""
    global _compilers
    with _changed:
        _compilers += 1
    try:
        yield
    finally:
        with _changed:
            _compilers -= 1
            _changed.notify_all()


TritonFunction.get_or_create_kernel = _shared()(TritonFunction.get_or_create_kernel)  # for other libraries' kernels too
