import contextlib

import pytest

from neurun_py.session.cached import CachedCatalog
from support.open_shapes import no_plan_for_each_shape


def pytest_configure(config):
    config.addinivalue_line("markers", "caches: it uses the cache of executables in this process")
    config.addinivalue_line("markers", "plans_each_shape: planning with open dimensions may fail in it")


@pytest.fixture(autouse=True)
def _no_stored_executables(request, monkeypatch):
    """Many tests patch the compiler, and must neither find another's executable nor leave theirs behind."""
    if not request.node.get_closest_marker("caches"):
        monkeypatch.setattr(CachedCatalog, "_home", lambda self: None)


@pytest.fixture(autouse=True)
def _no_silent_plan_for_each_shape(request):
    """An exception under open dimensions shows to a user only as slowness."""
    with contextlib.nullcontext() if request.node.get_closest_marker("plans_each_shape") else no_plan_for_each_shape():
        yield
