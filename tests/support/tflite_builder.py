"""Writes .tflite and .circle files."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from circle_schema import circle

SAME, VALID = 0, 1
NO_ACTIVATION, RELU, RELU_N1_TO_1, RELU6 = range(4)

# The table that holds an operator's options, where that is not simply its name in camel case.
_OPTION_TABLES = {
    "AVERAGE_POOL_2D": "Pool2D",
    "L2_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    "BIDIRECTIONAL_SEQUENCE_RNN": "BidirectionalSequenceRNN",
    "CONV_3D_TRANSPOSE": "Conv3D",
    **dict.fromkeys(("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"), "Random"),
    "MEAN": "Reducer",
    "SUM": "Reducer",
    **{f"REDUCE_{name}": "Reducer" for name in ("ALL", "ANY", "MAX", "MIN", "PROD")},
}
_TABLE_NAMES = {name.lower(): name for name in vars(circle) if name.endswith("Options")}


def options_table(kind):
    return _TABLE_NAMES.get(_OPTION_TABLES.get(kind, kind).replace("_", "").lower() + "options")


@dataclass(frozen=True)
class Scale:
    """Quantisation parameters, written just as they are given."""

    scale: object
    zero_point: object = 0
    axis: int = 0


@dataclass(eq=False)
class Tensor:
    index: int
    record: object
    dtype: np.dtype
    scale: Scale | None

    @property
    def name(self):
        return self.record.name

    @property
    def shape(self):
        return tuple(self.record.shape)


class TfliteBuilder:
    """One subgraph. Runtimes work out the shapes of results themselves, so those may be left out."""

    def __init__(self, parent=None):
        self.model = parent.model if parent else circle.Model.ModelT()
        if not parent:
            self.model.version = 3
            self.model.subgraphs, self.model.operatorCodes, self.model.signatureDefs = [], [], []
            self.model.buffers = [circle.Buffer.BufferT()]
        self.index = len(self.model.subgraphs)
        self.graph = circle.SubGraph.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []
        self.model.subgraphs.append(self.graph)

    def tensor(self, shape=(), dtype="float32", scale=None, name=None, data=None, type_name=None):
        record, index = circle.Tensor.TensorT(), len(self.graph.tensors)
        record.shape, record.name = [int(n) for n in shape], f"t{index}" if name is None else name
        record.type = getattr(circle.TensorType.TensorType, type_name or np.dtype(dtype).name.upper())
        if scale:
            record.quantization = parameters = circle.QuantizationParameters.QuantizationParametersT()
            parameters.scale = np.atleast_1d(np.asarray(scale.scale, np.float32))
            zero_points = np.asarray(scale.zero_point, np.int64)
            parameters.zeroPoint = zero_points if zero_points.ndim else np.full(parameters.scale.size, zero_points)
            parameters.quantizedDimension = scale.axis
        if data is not None:
            record.buffer = len(self.model.buffers)
            self.model.buffers.append(circle.Buffer.BufferT())
            self.model.buffers[-1].data = np.frombuffer(data, np.uint8)
        self.graph.tensors.append(record)
        return Tensor(index, record, np.dtype(dtype), scale)

    def input(self, shape, dtype="float32", scale=None, name=None):
        tensor = self.tensor(shape, dtype, scale, name)
        self.graph.inputs.append(tensor.index)
        return tensor

    def variable(self, shape, dtype="float32", scale=None):
        tensor = self.tensor(shape, dtype, scale)
        tensor.record.isVariable = True
        return tensor

    def constant(self, array, scale=None, name=None):
        """Python's numbers become int32 or float32."""
        if not isinstance(array, np.ndarray | np.generic):
            array = np.asarray(array)
            array = array.astype({"i": np.int32, "f": np.float32}.get(array.dtype.kind, array.dtype))
        return self.tensor(array.shape, array.dtype, scale, name, array.tobytes())

    def int4(self, array, scale):
        nibbles = np.append(array.ravel(), [0] * (array.size % 2)).astype(np.uint8) & 15
        packed = nibbles[::2] | nibbles[1::2] << 4
        return self.tensor(array.shape, "int8", scale, data=packed.tobytes(), type_name="INT4")

    def op(self, kind, *inputs, out=None, custom_options=None, **options):
        """Add an operator, and return its result or the list of them.

        An input is a Tensor, None where it is absent, or the value of a constant. `out` is a Tensor or a list of
        them; by default there is one, with the elements of the first input. A `kind` that is no builtin is custom.
        """
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        out = self.tensor((), inputs[0].dtype, inputs[0].scale) if out is None else out
        operator = circle.Operator.OperatorT()
        operator.opcodeIndex = self._code(kind)
        operator.inputs = [x.index if x else -1 for x in inputs]
        operator.outputs = [x.index for x in (out if isinstance(out, list) else [out])]
        if custom_options is not None:
            operator.customOptions = np.frombuffer(custom_options, np.uint8)
        if options:
            name = options_table(kind)
            record = getattr(getattr(circle, name), f"{name}T")()
            assert set(options) <= set(vars(record)), f"{name} has {list(vars(record))}"
            vars(record).update(options)
            if code := getattr(circle.BuiltinOptions.BuiltinOptions, name, None):
                operator.builtinOptionsType, operator.builtinOptions = code, record
            else:
                operator.builtinOptions2Type = getattr(circle.BuiltinOptions2.BuiltinOptions2, name)
                operator.builtinOptions2 = record
        self.graph.operators.append(operator)
        return out

    def set_outputs(self, *outputs):
        self.graph.outputs = [tensor.index for tensor in outputs]

    def signature(self, key, inputs, outputs):
        """`inputs` and `outputs` are dicts of tensors."""
        signature = circle.SignatureDef.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = key, self.index
        signature.inputs, signature.outputs = [], []
        for entries, tensors in ((signature.inputs, inputs), (signature.outputs, outputs)):
            for name, tensor in tensors.items():
                entries.append(circle.TensorMap.TensorMapT())
                entries[-1].name, entries[-1].tensorIndex = name, tensor.index
        self.model.signatureDefs.append(signature)

    def finish(self, *outputs, identifier=b"TFL3"):
        self.set_outputs(*outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), identifier)
        return bytes(builder.Output())

    def _code(self, kind):
        builtins = circle.BuiltinOperator.BuiltinOperator
        code = circle.OperatorCode.OperatorCodeT()
        code.builtinCode = getattr(builtins, kind, builtins.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = 2 if kind == "BROADCAST_TO" else 1
        code.customCode = kind if code.builtinCode == builtins.CUSTOM else None
        self.model.operatorCodes.append(code)
        return len(self.model.operatorCodes) - 1
