import importlib.metadata
import tomllib

import pytest

from support.commands import ROOT


@pytest.fixture(scope="session")
def entry_point(tmp_path_factory):
    """A folder for the path in which the backend is declared as pip would, unless the project is installed."""
    folder = tmp_path_factory.mktemp("site")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="neurun"):
        (info := folder / "neurun_py-0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: neurun-py\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nneurun = {declared['neurun']}\n")
    return folder


@pytest.fixture(autouse=True)
def _inference(entry_point, monkeypatch):
    import torch

    monkeypatch.syspath_prepend(entry_point)
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield
