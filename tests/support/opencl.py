"""What the tests of the `opencl` backend share."""

import numpy as np
import pytest

from neurun_py.backends.opencl import driver
from neurun_py.backends.opencl.memory import Pool
from neurun_py.compiler.callbacks import last_uses
from neurun_py.ir import HOST
from neurun_py.session import inside

ALONE = {"backends": ["opencl"]}
# The defaults of a GPU, whatever the device.
GPU_TILES = {"width": 4, "rows": 4, "vectors": 2, "work_group": 64, "map_group": 64}


def require_device():
    if reason := driver.unavailable_reason():
        pytest.skip(reason)


def pool_of(session):
    return inside(session).catalog.compiler.backends["opencl"].memory


def needed_bytes(plan):
    """The weights of the device's steps, and the most bytes of its tensors that are live at once."""
    nodes = [node for step in plan.steps if step.device for node in step.group.nodes]
    weights = {x.constant.key: x.type.nbytes for node in nodes for x in node.inputs if x.constant}
    ending, live, most = last_uses(plan.steps), 0, 0
    for number, step in enumerate(plan.steps):
        live += sum(x.type.nbytes for x in step.group.outputs if x.memory != HOST)
        most = max(most, live)
        live -= sum(x.type.nbytes for x in ending.get(number, ()))
    return sum(weights.values()) + most


def fence_buffers(patch):
    """Each tensor gets a new buffer of just its size, full of NaN. Its slack must still be so when it is freed."""

    def take(pool, size):
        block = pool.new_block(size)
        driver.cl.enqueue_copy(pool.queue, block.buffer, np.full(block.buffer.size, 255, np.uint8))
        return block

    def give_back(pool, block):
        block.users -= 1
        if not block.users:
            slack = np.empty(block.buffer.size - block.size, np.uint8)
            driver.cl.enqueue_copy(pool.queue, slack, block.buffer, src_offset=block.size)
            assert (slack == 255).all(), "a kernel wrote beyond its output"
            pool.drop(block)

    patch(Pool, "take", take)
    patch(Pool, "give_back", give_back)
