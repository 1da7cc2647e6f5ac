"""PyTorch for the tests, which skip without it."""

import copy

import pytest

# Without PyTorch, the folder of its tests would answer to `import torch`.
nn = pytest.importorskip("torch.nn")
torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def check(module, *calls, **settings):
    """Compiled, it gives what a copy does eagerly, and leaves its arguments alike. Each call is a tuple of those."""
    eager, compiled = copy.deepcopy(module), torch.compile(module, backend="neurun", **settings)
    for arguments in calls:
        copies = copy.deepcopy(arguments)
        assert_close(compiled(*arguments), eager(*copies))
        assert_close(arguments, copies)
