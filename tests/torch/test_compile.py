"""`torch.compile(backend="neurun")` against eager PyTorch."""

import logging
import os
import re

import pytest

from neurun_py import UnsupportedError
from support.commands import python
from support.pytorch import check, nn, torch


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.ModuleList(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)) for _ in range(2))
        for _, norm in self.layer:
            norm.running_mean.normal_()

    def forward(self, x, rows, factor):
        for layer in self.layer[:2]:
            x = layer(x).relu()
        return x[:, :, :rows] * factor, x.shape[0] * 2


def test_open_sizes_and_numbers_share_an_export_and_pins_name_modules(monkeypatch, caplog):
    from neurun_py.pytorch import compiled

    exports, export = [], compiled.exported
    monkeypatch.setattr(compiled, "exported", lambda *given: exports.append(given) or export(*given))
    caplog.set_level(logging.DEBUG, "neurun_py.torch")
    calls = [(torch.randn(n, 4, 4 + n, 6 + n), n + 1, 1 / n) for n in (3, 5, 6)]
    options = {"config": {"backends": ["cpu"], "nodes": {"layer.1": "acl_like", "absent": "cpu"}}}
    check(Network().eval(), *calls, dynamic=True, options=options)
    assert len(exports) == 1
    assert re.findall(r"^\* Conv2D \[(\w+)", caplog.text, re.MULTILINE) == ["cpu", "acl_like"]
    assert caplog.text.count("matches 'absent'") == 1


def test_a_size_for_which_the_exporter_is_fixed_gets_an_export_of_its_own():
    # Dynamo leaves the slice open, but the exporter assumes that it ends within the tensor.
    check(lambda x, n: x[:n].flatten().flip(0), (torch.randn(5, 2), 3), (torch.randn(3, 2), 7), dynamic=True)


def test_views_and_writes_survive_a_graph_break():
    def program(x):
        rows, doubled = x[1:], x * 2
        column = doubled.t()[1]
        torch._dynamo.graph_break()
        for view in (rows, column):  # a break in a loop leaves the rest to Python
            torch._dynamo.graph_break()
            view += 1
        return doubled

    check(program, (torch.randn(3, 4),))


def test_a_buffer_that_the_module_writes_carries_over():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x
            return self.total * x

    check(Counter(), *[(torch.randn(3),) for _ in range(3)])


def test_the_fast_paths_of_attention():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            self.late = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.early = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=True)

        def forward(self, x, padding, causal):
            return self.attention(x, x, x, padding), self.late(x), self.early(x, causal, padding)

    padding, causal = torch.arange(5) > torch.tensor([[2], [3]]), torch.ones(5, 5).triu(1).bool()
    check(Attention().eval(), (torch.randn(2, 5, 8), padding, causal))


@pytest.mark.parametrize(
    ("module", "x", "has_gradients", "words"),
    [
        (nn.Linear(3, 3), torch.ones(2, 3), True, "needs gradients.*no_grad"),
        (nn.Dropout(), torch.ones(2, 3), False, r'dropout in "0" is in training mode.*\.eval\(\)'),
        (nn.BatchNorm1d(3), torch.ones(2, 3), False, 'batch_norm in "0" is in training mode'),
        (nn.Linear(3, 3, device="meta"), torch.ones(2, 3, device="meta"), False, "on the device meta"),
        (nn.ReLU(), torch.ones(2, 3, dtype=torch.bfloat16), False, "bfloat16, which is not supported"),
    ],
)
def test_what_is_not_inference_on_the_cpu_is_refused(module, x, has_gradients, words):
    with torch.set_grad_enabled(has_gradients), pytest.raises(UnsupportedError, match=words):
        torch.compile(nn.Sequential(module), backend="neurun")(x)


def test_strides_that_the_exporter_would_misread_are_refused():
    with pytest.raises(UnsupportedError, match="as_strided of a view"):
        torch.compile(lambda x: x.as_strided((2, 2), (1, 2)) + 1, backend="neurun")(torch.ones(3, 4).t())


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match=r"ConfigError.*not threads"):
        torch.compile(torch.sin, backend="neurun", options={"threads": 2})(torch.ones(2))


def test_a_second_process_finds_the_graph_and_the_cache_holds_no_weight(entry_point, tmp_path, monkeypatch):
    monkeypatch.setenv("NEURUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", f"{entry_point}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    code = """if True:
        import sys, torch
        module, x = torch.nn.Sequential(torch.nn.Linear(96, 96)), torch.randn(2, 96)
        compiled = torch.compile(module, backend="neurun", options={"config": {"backends": ["reference"]}})
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), module(x))
    """
    exec(code, names := {})
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    values = [x.detach().numpy().ravel()[0].tobytes() for x in (*names["module"].parameters(), names["x"])]
    assert b"Gemm" in stored and not any(value in stored for value in values)
    outcome = python("-c", f"{code}\nprint('onnxscript' in sys.modules)", cwd=tmp_path)  # with other random weights
    assert (outcome.status, outcome.out) == (0, "False\n"), outcome.err
