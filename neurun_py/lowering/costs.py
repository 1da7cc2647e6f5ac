"""What `placement: auto` minimises. Subclass `CostModel` to solve with other costs, such as measured ones."""

from neurun_py.contract import Backend
from neurun_py.ir import Node, TensorType
from neurun_py.ir.symbolic import typical
from neurun_py.kernels.rule import BYTES_PER_SECOND, STEP_SECONDS
from neurun_py.simd.machine import MACHINE

# These rates count a tensor's bytes once, though they are read and written.
# The permute's was fitted with AVX-512, and the copy's on the default `Machine`.
_PERMUTED_BYTES_PER_SECOND = BYTES_PER_SECOND / 2
_NEAR_BYTES = MACHINE.l2_bytes // 8  # so many are still in the cache, and move twice as fast
_COPIED_BYTES_PER_SECOND = BYTES_PER_SECOND / 8
_COPY_SECONDS = 100 * STEP_SECONDS  # a copy between memories leaves the compiled loop for Python


class CostModel:
    """Estimates in seconds, which need no measuring and are the same every time."""

    def kernel(self, node: Node, backend: Backend) -> float:
        """The node as a step of its own. It is as the passes before lowering left it, so its images are NHWC."""
        return backend.cost(node)

    def absorbs(self, producer: Node, consumer: Node, backend: Backend) -> bool:
        """Whether `consumer` costs nothing when both are on this backend, in one layout."""
        return backend.absorbs(producer, consumer)

    def permute(self, tensor: TensorType) -> float:
        """Bringing the tensor into one more order."""
        nbytes = typical(tensor.nbytes)
        return 2 * STEP_SECONDS + (nbytes - min(nbytes, _NEAR_BYTES) / 2) / _PERMUTED_BYTES_PER_SECOND

    def copy(self, tensor: TensorType) -> float:
        """Bringing the tensor into one more memory."""
        return _COPY_SECONDS + tensor.nbytes / _COPIED_BYTES_PER_SECOND


class GreedyCosts(CostModel):
    """Gives each operation the backend that is fastest for it alone, whatever that costs in permutes."""

    def __init__(self, costs: CostModel | None = None) -> None:
        self._costs = costs or CostModel()

    def kernel(self, node: Node, backend: Backend) -> float:
        return self._costs.kernel(node, backend)

    def absorbs(self, producer: Node, consumer: Node, backend: Backend) -> bool:
        return False

    def permute(self, tensor: TensorType) -> float:
        return 0

    def copy(self, tensor: TensorType) -> float:
        return 0
