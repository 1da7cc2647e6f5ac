import pytest

from neurun_py.ir import ops
from support.shared_kernels import check_node, values

UNITS, WIDTH = 19, 11


@pytest.mark.parametrize(
    ("op", "batch"),
    [
        (ops.RNN(candidate_activation=ops.Relu(), reverse=True), 1),
        (ops.GRU(), 1),
        (ops.GRU(reset_after=True, clip=1.5), 20),
        (ops.LSTM(cell_clip=0.8), 1),
        (ops.LSTM(cell_clip=0.8), 20),
        (ops.ProjectedLSTM(projection_clip=0.3, reverse=True), 20),
    ],
)
def test_sequences(op, batch):
    width = WIDTH if isinstance(op, ops.ProjectedLSTM) else UNITS
    total = op.gate_count * UNITS
    shapes = [(total, width), (batch, width), *op.further_shapes(batch, UNITS, width)]
    rest = [values(*shape, seed=number) / 8 for number, shape in enumerate(shapes)]
    check_node(op, values(6, batch, total), *rest, constant=(1, 2) if batch == 1 else ())
