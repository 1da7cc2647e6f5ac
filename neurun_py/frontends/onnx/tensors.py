"""Element types, and the data of a tensor: in the message, in the file's bytes, or in a file beside the model."""

import functools
import math
from collections.abc import Callable

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from neurun_py.cache.snapshots import Snapshot
from neurun_py.errors import printable
from neurun_py.frontends.onnx.file import FileTensor
from neurun_py.frontends.onnx.messages import pb
from neurun_py.frontends.unsupported import Unsupported, advice_on
from neurun_py.ir import Constant, TensorType
from neurun_py.ir.ops import InvalidOperation, require
from neurun_py.ir.tensor import FLOAT16, FLOAT32, INT8, INT32, UINT8
from neurun_py.ir.verifier import type_problem

DTYPES: dict[int, np.dtype] = {
    pb.TensorProto.BOOL: np.dtype(np.bool_),
    pb.TensorProto.FLOAT16: np.dtype(np.float16),
    pb.TensorProto.FLOAT: np.dtype(np.float32),
    pb.TensorProto.DOUBLE: np.dtype(np.float64),
    pb.TensorProto.INT8: np.dtype(np.int8),
    pb.TensorProto.INT16: np.dtype(np.int16),
    pb.TensorProto.INT32: np.dtype(np.int32),
    pb.TensorProto.INT64: np.dtype(np.int64),
    pb.TensorProto.UINT8: np.dtype(np.uint8),
    pb.TensorProto.UINT16: np.dtype(np.uint16),
    pb.TensorProto.UINT32: np.dtype(np.uint32),
    pb.TensorProto.UINT64: np.dtype(np.uint64),
}
ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}
# These serve only as weights that are dequantised, where a wider type means the same.
NIBBLES: dict[int, np.dtype] = {pb.TensorProto.INT4: INT8, pb.TensorProto.UINT4: UINT8}
BFLOAT16 = pb.TensorProto.BFLOAT16
# A bfloat16 weight is held as float32, and may go to any operator.
WIDENED: dict[int, np.dtype] = {**NIBBLES, pb.TensorProto.BFLOAT16: FLOAT32}


# It gives the file at a location of external data, or raises an OSError or a ValueError that says what is wrong.
DataFiles = Callable[[str], Snapshot]


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def why_lacking(element: int) -> str:
    known = element in pb.TensorProto.DataType.values()
    name = pb.TensorProto.DataType.Name(element).lower() if known else str(element)
    return f"the element type {name} is not supported{advice_on(name)}"


def dtype_of(element: int) -> np.dtype:
    if element not in DTYPES:
        raise Unsupported(why_lacking(element))
    return DTYPES[element]


def require_known_fields(*messages: Message) -> None:
    """A field of a later version of the format may change what the others mean."""
    for message in messages:
        if unknown := UnknownFieldSet(message):
            raise Unsupported(
                f"the unknown field {unknown[0].field_number} of {type(message).__name__} is not supported"
            )


def tensor_of(array: np.ndarray) -> FileTensor:
    return FileTensor(TensorType(array.shape, array.dtype), Constant.of(array), ELEMENTS[array.dtype])


def read_tensor(proto: pb.TensorProto, data_files: DataFiles, raw: memoryview | None = None) -> FileTensor:
    """`raw` is the raw data, where the message was parsed without it."""
    require_known_fields(proto)
    if proto.HasField("segment"):
        raise Unsupported(f'tensor "{printable(text(proto.name))}": a segment of a tensor is not supported')
    shape, element = tuple(proto.dims), proto.data_type
    dtype = DTYPES.get(element) or WIDENED.get(element)
    if dtype is None:
        return FileTensor(TensorType((0,), FLOAT32), Constant.of(np.zeros(0, FLOAT32)), element)
    try:
        _require_possible(tensor := TensorType(shape, dtype))
        data = _read_data(proto, data_files, raw)
    except (InvalidOperation, ValueError, OSError, RuntimeError) as error:
        raise InvalidOperation(f'tensor "{printable(text(proto.name))}": {printable(str(error))}') from None
    if element in DTYPES and dtype.kind != "b":
        return FileTensor(tensor, Constant.of(np.frombuffer(data, dtype).reshape(shape)), element)
    stored, widen = Constant.of(np.frombuffer(data, UINT8)), functools.partial(_widened, element, tensor)
    return FileTensor(tensor, Constant.derive(f"element {element} {tensor}", widen, [stored], tensor.nbytes), element)


def _widened(element: int, tensor: TensorType, data: np.ndarray) -> np.ndarray:
    if element == pb.TensorProto.BFLOAT16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(FLOAT32).reshape(tensor.shape)
    if element in NIBBLES:
        pairs = data.view(tensor.dtype)
        return (np.stack([pairs << 4, pairs], 1) >> 4).reshape(-1)[: tensor.size].reshape(tensor.shape)
    return data.astype(tensor.dtype).reshape(tensor.shape)


def read_sparse_tensor(proto: pb.SparseTensorProto, data_files: DataFiles) -> FileTensor:
    values, indices = (read_tensor(part, data_files) for part in (proto.values, proto.indices))
    shape, places = tuple(proto.dims), indices.constant.array()
    _require_possible(values.type.with_shape(shape))
    dense = np.zeros(shape, values.type.dtype)
    try:
        (dense if places.ndim == 2 else dense.reshape(-1))[tuple(np.atleast_2d(places.T))] = values.constant.array()
    except (IndexError, ValueError):
        raise InvalidOperation("the indices of a sparse tensor do not fit its shape or its values") from None
    return FileTensor(values.type.with_shape(shape), Constant.of(dense), values.element)


def _require_possible(tensor: TensorType) -> None:
    if problem := type_problem(tensor):
        raise InvalidOperation(problem)


def _read_data(proto: pb.TensorProto, data_files: DataFiles, raw: memoryview | bytes | None) -> memoryview | bytes:
    shape, element = tuple(proto.dims), proto.data_type
    dtype = FLOAT16 if element == pb.TensorProto.BFLOAT16 else DTYPES.get(element) or NIBBLES[element]
    nbytes = (math.prod(shape) + 1) // 2 if element in NIBBLES else math.prod(shape) * dtype.itemsize
    if proto.data_location == pb.TensorProto.EXTERNAL:
        raw = _read_external(proto, data_files, nbytes)
    elif raw is None and proto.HasField("raw_data"):
        raw = proto.raw_data
    if raw is None:
        raw = _listed_values(proto, dtype).tobytes()
    require(len(raw) == nbytes, f"it has {len(raw)} bytes of data, but its shape {list(shape)} needs {nbytes}")
    return raw


def _listed_values(proto: pb.TensorProto, dtype: np.dtype) -> np.ndarray:
    """All that is narrower than 32 bits, float16 included, lists its bits among the 32-bit integers."""
    if dtype.itemsize < 4 or dtype == INT32:
        return np.array(proto.int32_data, INT32).astype(f"u{dtype.itemsize}")
    if dtype.kind == "u":
        return np.array(proto.uint64_data, np.uint64).astype(dtype)
    return np.array(proto.int64_data if dtype.kind == "i" else proto.float_data or proto.double_data, dtype)


def _read_external(proto: pb.TensorProto, data_files: DataFiles, nbytes: int) -> memoryview | bytes:
    entries = {text(entry.key): text(entry.value) for entry in proto.external_data}
    location = entries.get("location", "")
    content = data_files(location).content()
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", nbytes))
    require(length == nbytes, f"it has {length} bytes of data, but its shape needs {nbytes}")
    require(0 <= offset <= len(content) - nbytes, f'its data file "{location}" is too short')
    return memoryview(content)[offset : offset + nbytes]
