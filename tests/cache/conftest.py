import pytest

from neurun_py.cache import folder, stamps
from neurun_py.compiler.stages import StageCompiler


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache. Each file counts as settled, so that its stamp is put to the test."""
    monkeypatch.setenv("NEURUN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(stamps, "_TICK_NS", 0)
    folder._warn_once.cache_clear()
    return tmp_path / "cache"


@pytest.fixture(params=["read", "mapped"])
def either_size(request, monkeypatch):
    """Small files take the way of large ones too."""
    if request.param == "mapped":
        monkeypatch.setattr(folder, "LEAST_MAPPED_BYTES", 2000)
        monkeypatch.setattr(folder, "LEAST_SEALED_BYTES", 2000)


@pytest.fixture
def compiled(monkeypatch):
    """A list that grows with each plan that is compiled."""
    calls, compile_stage = [], StageCompiler.compile
    monkeypatch.setattr(StageCompiler, "compile", lambda *given: calls.append(1) or compile_stage(*given))
    return calls
