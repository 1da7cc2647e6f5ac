"""`schemas.json` says what the onnx package says. Run this file to write it anew."""

import subprocess
import sys

import onnx
import pytest

from neurun_py.frontends.onnx import schemas
from neurun_py.frontends.onnx.converters import CONVERTERS


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < schemas.NEWEST_OPSET, reason="the onnx package is older")
def test_the_kept_schemas_are_those_of_the_onnx_package():
    assert schemas.KEPT.read_text() == schemas.render_kept(CONVERTERS)


def test_loading_does_not_import_the_onnx_package_nor_spoil_it(tmp_path):
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (y) { y = Softmax(x) }')
    onnx.save(model, tmp_path / "model.onnx")
    script = """
import sys, neurun_py
neurun_py.load("model.onnx", {"backends": ["reference"]})
assert "onnx" not in sys.modules
import onnx, pickle
assert pickle.loads(pickle.dumps(onnx.load("model.onnx"))).graph.node[0].op_type == "Softmax"
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


if __name__ == "__main__":
    schemas.KEPT.write_text(schemas.render_kept(CONVERTERS))
