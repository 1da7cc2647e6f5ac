"""ONNX Runtime's `OrtValue` and `IOBinding`, over numpy arrays. The only device is the CPU."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from neurun_py.compat.errors import BadArgument, BadCall, also, invalid_argument
from neurun_py.errors import printable
from neurun_py.executable.specs import spelled

_TYPE_NAMES = {"float32": "float", "float64": "double"}


def type_name(dtype: np.dtype) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype.name, dtype.name)})"


def unwrapped(value: Any) -> Any:
    """The memory of an `OrtValue`, ours or ONNX Runtime's. Anything else stays as it is."""
    return value.numpy() if hasattr(value, "is_sparse_tensor") else value


class OrtValue:
    def __init__(self, ortvalue: np.ndarray) -> None:
        if not isinstance(ortvalue, np.ndarray):
            raise BadCall(f"an OrtValue holds a numpy array, not {type(ortvalue).__name__}")
        self._array = ortvalue

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """It shares the memory of a contiguous array."""
        _check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C") if isinstance(numpy_obj, np.ndarray) else numpy_obj)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> Self:
        dtype = _dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise BadCall(f"the elements of an array of {data.dtype} cannot be read as {dtype}")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> Self:
        _check_device(device_type if memory_info is None else memory_info.name)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        if not hasattr(data, "__dlpack__"):
            raise BadCall(f"from_dlpack takes the tensor itself, not a {type(data).__name__}")
        return cls(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        return self._array.view()

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        from onnx import helper

        return helper.np_dtype_to_tensor_dtype(self._array.dtype)

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def update_inplace(self, data: Any) -> None:
        array = np.asarray(unwrapped(data))
        if (array.size, array.dtype) != (self._array.size, self._array.dtype):
            raise BadCall(f"an OrtValue of {_type(self._array)} cannot take {_type(array)}")
        self._array[...] = array.reshape(self._array.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


class IOBinding:
    """Inputs are read where they lie when the run starts. A result is copied to the buffer that is bound to it."""

    def __init__(self, session: Any) -> None:
        if not hasattr(session, "_neurun_origin"):
            raise BadArgument("the session was made before install(), so it is ONNX Runtime's; make it again")
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, np.ndarray | None] = {}  # None where the run allocates the output
        self._results: dict[str, np.ndarray] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape, name)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self._bind_output(name, None)
        elif element_type is None or shape is None:
            raise BadArgument(f'output "{printable(name)}": a buffer needs its element_type and shape')
        else:
            self._bind_output(name, _array_at(buffer_ptr, element_type, shape, name))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._bind_output(name, ortvalue.numpy())

    def synchronize_inputs(self) -> None:
        """On the CPU there is never a copy to wait for."""

    def synchronize_outputs(self) -> None:
        """A run returns with its outputs written."""

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        arrays = {name: self._results.get(name) if x is None else x for name, x in self._buffers.items()}
        if waiting := [name for name, array in arrays.items() if array is None]:
            origin = self._session._neurun_origin
            raise BadCall(f'{origin}: output "{printable(waiting[0])}" has no value before a run')
        return [OrtValue(array) for array in arrays.values() if array is not None]

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results.clear()

    def _bind_output(self, name: str, buffer: np.ndarray | None) -> None:
        self._buffers[name] = buffer
        self._results.pop(name, None)

    def _run(self, session: Any, run: Callable[[list[str], dict[str, Any]], list[np.ndarray]]) -> None:
        origin = session._neurun_origin
        if session is not self._session:
            raise BadArgument(f"{origin}: the IOBinding belongs to another session")
        if not self._buffers:
            raise BadCall(f"{origin}: the IOBinding has no output")
        try:
            arrays = run(list(self._buffers), self._inputs)
        except BadArgument as error:
            raise also(error, RuntimeError) from None
        results = dict(zip(self._buffers, arrays, strict=True))
        buffers = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}
        for name, buffer in buffers.items():
            if (buffer.shape, buffer.dtype) != (results[name].shape, results[name].dtype):
                problem = f'output "{printable(name)}" is {_type(results[name])}, but its buffer is {_type(buffer)}'
                raise also(invalid_argument(f"{origin}: {problem}"), RuntimeError)
        for name, buffer in buffers.items():
            buffer[...] = results.pop(name)
        self._results = results


def _type(array: np.ndarray) -> str:
    return spelled(array.shape, array.dtype)


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise BadCall(f'there is no device "{printable(device_type)}"; neurun-py keeps tensors on "cpu"')


def _dtype(element_type: Any) -> np.dtype:
    """From numpy's type, or ONNX's number for one."""
    try:
        if not isinstance(element_type, int):
            return np.dtype(element_type)
        from onnx import helper

        return helper.tensor_dtype_to_np_dtype(element_type)
    except (KeyError, TypeError):
        raise BadCall(f"{element_type!r} is no element type") from None


def _array_at(address: int, element_type: Any, shape: Sequence[int], name: str) -> np.ndarray:
    dtype, extents = _dtype(element_type), tuple(map(int, shape))
    size = math.prod(extents) * dtype.itemsize
    if min(extents, default=0) < 0 or dtype.kind not in "biufc" or (size and not address):
        raise BadCall(f'"{printable(name)}": there is no {dtype}{list(extents)} at the address {address}')
    if not size:
        return np.empty(extents, dtype)
    # ctypes would make a class for each new size, so the view is cut from one that spans any.
    return np.frombuffer(memoryview(_Memory.from_address(address)), np.uint8, size).view(dtype).reshape(extents)


_Memory = ctypes.c_char * (1 << 40)
