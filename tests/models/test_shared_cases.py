"""Small models of kinds that runtimes get wrong or refuse, each with a peer's answer."""

import numpy as np
import pytest

import neurun_py
from support.compare import assert_close
from support.shared import SHARED, shared_path

CASES = sorted(path.parent.relative_to(SHARED).as_posix() for path in SHARED.glob("cases/**/expected.npz")) or ["cases"]


@pytest.mark.parametrize("backend", [None, "cpu", "acl_like"])
@pytest.mark.parametrize("name", CASES)
def test_gives_the_expected_values(name, backend):
    folder = shared_path(name)
    (model,) = folder.glob("model.*")
    session = neurun_py.load(model, backend and {"backends": [backend]})
    assert_close(session.run(dict(np.load(folder / "inputs.npz"))), dict(np.load(folder / "expected.npz")))
