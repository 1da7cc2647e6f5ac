"""Operators that select by the data."""

from neurun_py.frontends.stages import Counted
from neurun_py.frontends.tflite.importer import Site, Value
from neurun_py.frontends.tflite.operators.table import as_stored, converts
from neurun_py.frontends.unsupported import Unsupported
from neurun_py.ir import Operand, ops
from neurun_py.ir.ops import require
from neurun_py.ir.tensor import FLOAT32


def counted(site: Site, padded: Operand, count: Operand) -> Value:
    """The first `count` rows. Unless that is known, the stage ends here."""
    if not count.constant:
        return Counted(padded, 0, count)
    rank, sizes = padded.type.rank, (count.data.item(), *padded.shape[1:])
    return site.add(ops.Slice(starts=(0,) * rank, sizes=sizes, steps=(1,) * rank), padded)


@converts("WHERE")
def where(site: Site) -> list[Value]:
    return [counted(site, *site.steps(ops.NonZero(axis=0), as_stored(site)))]


@converts("UNIQUE")
def unique(site: Site) -> list[Value]:
    x, output = as_stored(site), site.output_tensor().type
    require(x.type.rank == 1, "its input is not a vector")
    values, _, which, _, count = site.steps(ops.Unique(sorted=False, index_dtype=site.output_tensor(1).dtype), x)
    if output.quantization:
        values = site.add(ops.Cast(dtype=x.dtype), values, like=output, implied=True)
    return [counted(site, values, count), which]


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(site: Site) -> list[Operand]:
    """Its outputs are as long as its limit, so the data decides no shape."""
    is_soft, inputs = site.operator.kind.endswith("V5"), [site.input(position) for position in (0, 1, 3, 4)]
    if any(x.quantization for x in inputs):
        raise Unsupported(f"a quantised {site.operator.kind}")
    sigma = site.input(5) if is_soft else site.constant(0, FLOAT32)
    indices, scores, count = site.steps(ops.SoftNonMaxSuppression(most=site.sizes(2, 1)[0]), *inputs, sigma)
    return [indices, scores, count] if is_soft else [indices, count]
