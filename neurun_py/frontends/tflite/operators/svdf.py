"""SVDF: a fully connected layer gives each filter's newest value, and `ops.SVDF` does the rest."""

import numpy as np

from neurun_py.frontends.tflite import scaling
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.hybrid import apart, hybrid_product, is_hybrid, levels_of
from neurun_py.frontends.tflite.operators.sequences import activation, keep, real_weight, state
from neurun_py.frontends.tflite.operators.table import as_signed, converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, Rescale, TensorType, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import FLOAT32, INT8, INT16, INT32

_STATE = 4


def _rescale(*tensors: Operand | TensorType) -> Rescale:
    """From a product of the first two to the third. TFLite works it out in float32."""
    first, second, result = (np.float32(scaling.scale_of(tensor)) for tensor in tensors)
    return scaling.rescale([float(first * second / result)])


@converts("SVDF")
def svdf(site: Site) -> Operand:
    x, rank = site.input(), site.option("rank")
    is_float = x.dtype == FLOAT32
    if not is_float and (x.dtype, site.input(_STATE).dtype) != (INT8, INT16):
        raise Unsupported(f"SVDF on {x.dtype} with a state of {site.input(_STATE).dtype}")
    over_features, over_time = (real_weight(site, n) if is_float else site.input(n) for n in (1, 2))
    require(x.type.rank == over_time.type.rank == 2, "its input or its weights are not a matrix")
    require(rank > 0 and over_time.type.size, "its rank is not positive, or its weights are empty")
    filters, dtype = over_time.shape[0], FLOAT32 if is_float else INT32
    if is_hybrid(x, stored := as_signed(site, site.input(1))):
        features = hybrid_product(site, ops.FullyConnected(), x, *apart(site, stored), None, levels_of(site))
    else:
        no_bias = site.constant(np.zeros(filters, dtype))
        features = site.add(ops.FullyConnected(), x, over_features, no_bias, implied=True)
    bias = site.input(3) if site.has_input(3) else site.constant(np.zeros(filters // rank, dtype))
    before, output = state(site, _STATE, (x.shape[0], *over_time.shape)), site.output_tensor().type
    op = ops.SVDF(rank=rank)
    if not is_float:
        # TFLite demands ReLU here and never applies it: the output's range does that.
        if activation(site) != ops.Relu():
            raise Unsupported("an int8 SVDF with another activation than RELU")
        op = ops.SVDF(
            rank=rank, state_rescale=_rescale(x, over_features, before), rescale=_rescale(before, over_time, output)
        )
    y, after = site.steps(op, features, over_time, bias, before, like=[output, None])
    keep(site, _STATE, after)
    return site.result(activation(site), y) if is_float and site.option("fusedActivationFunction") else y
