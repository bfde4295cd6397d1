"""How much of the host's memory XLA may pin. Imports no JAX.

XLA pins one pool for each GPU, and reads the pools' cap, 64 GiB by default, as its backend starts.
"""

import contextlib
import os
import sys
from pathlib import Path

GIB = 2**30
CAP_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"

_DEFAULT_CAP_GIB = 64
_PINNABLE_SHARE = 0.85  # the rest is for Python, the compiler and the system


def pinnable_bytes() -> int:
    """For all of this host's GPUs together."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # a container's limit, or "max"
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(total * _PINNABLE_SHARE)


def pool_cap_bytes() -> int:
    return int(os.environ.get(CAP_VARIABLE, _DEFAULT_CAP_GIB)) * GIB


def fit_cap_to_host() -> None:
    """Replaces XLA's default cap, unless the user has or XLA has already read it."""
    if "jax" in sys.modules:
        from cai_jax.jax_private import backends_have_started

        if backends_have_started():
            return
    # With preallocation, XLA would pin the whole cap at once.
    if "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE" not in os.environ:
        os.environ.setdefault(CAP_VARIABLE, str(max(pinnable_bytes() // GIB, 1)))
