"""Small models of kinds that runtimes get wrong or refuse, each with a peer's answer."""

import numpy as np
import pytest

import neurun_py
from support.compare import assert_close
from support.shared import SHARED, shared_path

CASES = sorted(path.parent.relative_to(SHARED).as_posix() for path in SHARED.glob("cases/**/expected.npz")) or ["cases"]
# ONNX Runtime's answer is itself 5e-4 from the true transform, since it computes a long chirp in float32.
TOLERANCES = {"cases/new/stft_of_6144_points": 1e-3}


@pytest.mark.parametrize("backend", [None, "cpu", "acl_like"])
@pytest.mark.parametrize("name", CASES)
def test_gives_the_expected_values(name, backend):
    folder = shared_path(name)
    (model,) = folder.glob("model.*")
    session = neurun_py.load(model, backend and {"backends": [backend]})
    results = session.run(dict(np.load(folder / "inputs.npz")))
    assert_close(results, dict(np.load(folder / "expected.npz")), TOLERANCES.get(name, 1e-4))
