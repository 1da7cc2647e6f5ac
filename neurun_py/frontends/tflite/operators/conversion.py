"""Changes of type or scale."""

from neurun_py.frontends.tflite import scaling
from neurun_py.frontends.tflite.importer import Site
from neurun_py.frontends.tflite.operators.table import as_output, as_stored, converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, Quantization, TensorType, ops
from neurun_py.ir.ops import InvalidOperation


@converts("CAST")
def cast(site: Site) -> Operand:
    x, dtype = site.input(), site.output_tensor().dtype
    if x.dtype.kind == "c" and dtype.kind in "iu":
        x = site.add(ops.Real(), x)
    return site.result(ops.Cast(dtype=dtype, saturate=x.dtype.kind == "f" and dtype.kind in "iu"), x)


@converts("BITCAST")
def bitcast(site: Site) -> Operand:
    x, dtype = as_stored(site), site.output_tensor().dtype
    if x.dtype.itemsize != dtype.itemsize:
        raise Unsupported("BITCAST between types of different widths")
    return as_output(site, site.add(ops.BitCast(dtype=dtype), x))


@converts("DENSIFY")
def densify(site: Site) -> Operand:
    """Sparse weights are dense as soon as they are read."""
    return site.input()


@converts("DEQUANTIZE")
def dequantize(site: Site) -> Operand:
    kind = ops.Cast if site.input().dtype.kind == "f" else ops.Dequantize
    return site.result(kind(dtype=site.output_tensor().dtype), site.input())


@converts("QUANTIZE")
def quantize(site: Site) -> Operand:
    x, output = site.input(), site.output_tensor()
    if output.dtype.kind == "f":
        return site.result(ops.Cast(dtype=output.dtype), x)
    if not output.quantization:
        raise InvalidOperation(f"{output} has no scale")
    # The stated parameters, since 32-bit tensors have none in the IR.
    target = TensorType(x.shape, output.dtype, output.quantization)
    if x.dtype.kind == "f":
        return site.add(ops.Quantize(dtype=output.dtype), x, like=target)
    source = TensorType(x.shape, x.dtype, x.quantization or site.input_tensor(0).quantization)
    factor = scaling.scale_of(source) / scaling.scale_of(target)
    ops.require(all(map(_holds_zero_point, (source, target))), "a 32-bit tensor has a zero point")
    return site.result(ops.Requantize(dtype=output.dtype, rescale=scaling.rescale([factor])), x)


def _holds_zero_point(tensor: TensorType) -> bool:
    return tensor.dtype.itemsize < 4 or not (tensor.quantization or Quantization((1,), (0,))).zero_point


@converts("FAKE_QUANT")
def fake_quant(site: Site) -> Operand:
    low, high, bits, narrow = (site.option(name) for name in ("min", "max", "numBits", "narrowRange"))
    return site.result(ops.FakeQuant(low=low, high=high, bits=bits, narrow_range=bool(narrow)), site.input())
