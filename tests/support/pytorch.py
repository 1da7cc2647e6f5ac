"""PyTorch for the tests, which skip without it."""

import copy
import importlib.metadata

import pytest

# Without PyTorch, the folder of its tests would answer to `import torch`, and stay in `sys.modules`.
if not any(importlib.metadata.distributions(name="torch")):
    pytest.skip("it needs the extra `torch`", allow_module_level=True)
pytest.importorskip("onnxscript")
torch = pytest.importorskip("torch")
nn = torch.nn


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def check(module, *calls, **settings):
    """Compiled, it gives what a copy does eagerly, and leaves its arguments alike. Each call is a tuple of those."""
    eager, compiled = copy.deepcopy(module), torch.compile(module, backend="neurun", **settings)
    for arguments in calls:
        copies = copy.deepcopy(arguments)
        assert_close(compiled(*arguments), eager(*copies))
        assert_close(arguments, copies)
