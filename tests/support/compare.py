"""The comparisons that all tests use, and random placements."""

from collections.abc import Mapping

import numpy as np

FAST_BACKENDS = ("cpu", "acl_like")


def assert_close(actual, expected, tolerance=1e-4, label=""):
    """Floats agree within `tolerance` of max(1, largest finite |expected|), and all else exactly.

    Both sides are arrays, or lists or dicts of them. Shapes, types, NaNs and infinities must be the same.
    """
    if isinstance(expected, Mapping):
        assert set(actual) == set(expected), f"{label}: outputs {list(actual)}, but expected {list(expected)}"
        for name in expected:
            assert_close(actual[name], expected[name], tolerance, f"{label} {name}".strip())
    elif isinstance(expected, list | tuple):
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert_close(ours, theirs, tolerance, f"{label} output {index}".strip())
    else:
        _assert_arrays_close(np.asarray(actual), np.asarray(expected), tolerance, label)


def assert_equal(actual, expected, label=""):
    assert_close(actual, expected, 0, label)


def _assert_arrays_close(actual, expected, tolerance, label):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{label}: {actual.dtype}{list(actual.shape)}, but expected {expected.dtype}{list(expected.shape)}"
    )
    agree = actual == expected
    if expected.dtype.kind in "fc":
        bound = tolerance * float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        with np.errstate(all="ignore"):
            agree = agree | (np.abs(actual - expected) <= bound) | (np.isnan(actual) & np.isnan(expected))
    if not np.all(agree):
        wrong = np.argwhere(~agree)
        first = tuple(int(index) for index in wrong[0])
        raise AssertionError(
            f"{label}: {len(wrong)} of {expected.size} values differ; "
            f"at {list(first)} it is {actual[first]}, but expected {expected[first]}"
        )


def random_pins(node_count, seed, backends=FAST_BACKENDS, share=1.0):
    """A config that pins about `share` of the file's nodes to backends drawn from `backends`."""
    rng = np.random.default_rng(seed)
    return {"nodes": {index: str(rng.choice(backends)) for index in range(node_count) if rng.random() < share}}
