"""The backends that a test of every backend runs on."""

import pytest

from support.opencl import require_device


def config_for(backend):
    """`reference` takes what the backend lacks."""
    if backend == "opencl":
        require_device()
    return {"backends": list(dict.fromkeys([backend, "reference"]))}


every_backend = pytest.mark.parametrize("backend", ["reference", "cpu", "acl_like", "opencl"])
