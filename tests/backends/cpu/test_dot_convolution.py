import numpy as np
import pytest

from neurun_py.ir import ops
from support.shared_kernels import check_node, values


@pytest.mark.parametrize(
    ("image", "window", "attributes"),
    [
        ((2, 9, 21, 33), (1, 3, 3), {"padding": (1, 1, 1, 1)}),
        ((1, 1, 900, 1), (1, 1, 256), {"stride": (1, 2)}),
        ((1, 70, 3, 64), (1, 3, 3), {"dilation": (2, 1), "stride": (2, 1)}),
        ((1, 9, 40, 50), (2, 3, 5), {"padding": (0, 2, 3, 0), "clamp": (0, 6)}),
        ((1, 9, 40, 50), (3, 3, 5), {}),
    ],
)
def test_few_channels(image, window, attributes):
    x, weights = values(*image), values(*window, image[3]) / 10
    x[0, 0, -1, 0] = np.inf
    constant = (1, 2) if attributes else ()
    (step,) = check_node(ops.Conv2D(**attributes), x, weights, values(window[0]), constant=constant)
    assert step.method.startswith("dot products") or window[0] == 3


def test_several_groups_of_channels():
    check_node(ops.Conv2D(), values(1, 4, 80, 16), values(5, 3, 39, 16) / 10, values(5), constant=(1, 2))
