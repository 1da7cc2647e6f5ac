import pytest

from neurun_py.ir import ops
from support.ir_graphs import Net
from support.shared_kernels import check_graph


@pytest.mark.parametrize(("batch", "channels", "steps"), [(1, 40, 1), (1, 7, 1), (2, 40, 2)])
def test_one_images_scales_go_into_the_weights(batch, channels, steps):
    net = Net()
    scaled = net(ops.Mul(), net.input(batch, 1, 1, 21), net.input(batch, 12, 11, 21))
    y = net(ops.Add(), net.conv(scaled, channels), net.input(batch, 12, 11, channels))
    assert len(check_graph(net.done(y))) == steps
