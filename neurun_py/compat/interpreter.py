"""LiteRT's `Interpreter`, over a neurun-py session."""

import ctypes
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np

from neurun_py.compat import fallback, installation
from neurun_py.compat.errors import BadArgument, also
from neurun_py.compat.listing import Listing
from neurun_py.compat.tensors import Resources, Tensors
from neurun_py.config import Config, ConfigLike
from neurun_py.errors import ConfigError, NeurunError, UnsupportedError, printable, warn
from neurun_py.session.cached import open_catalog


class OpResolverType(Enum):
    """Each is accepted. Results are always those of `BUILTIN_REF`."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Delegate:
    """An `Interpreter` reports it as not honoured. Programs learn whether they have an accelerator by loading one."""

    def __init__(self, library: str, options: Mapping[str, Any] | None = None) -> None:
        try:
            ctypes.CDLL(library)
        except OSError as error:
            raise also(ConfigError(f"the delegate {library} cannot be loaded: {error}"), OSError, ValueError) from None
        self.library, self.options = library, options


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> Delegate:
    return Delegate(library, options)


class Interpreter:
    """Takes LiteRT's arguments, and `config` as `neurun_py.load` does.

    Errors are `NeurunError`s, and also the ValueError or RuntimeError that LiteRT raises. An option
    that cannot be honoured is reported as a warning on the logger `neurun_py`.
    """

    # Clients derive from it, and may use any name that LiteRT's class leaves free. Hence the private names.

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: Any = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        config: ConfigLike = None,
        **others: Any,
    ) -> None:
        source = model_path or model_content
        if not source or (model_path and model_content):
            raise BadArgument("an Interpreter takes either model_path or model_content")
        if num_threads is not None and (not isinstance(num_threads, int) or num_threads < 1):
            raise BadArgument(f"num_threads must be a whole number from 1 on, not {num_threads!r}")
        if getattr(experimental_op_resolver_type, "name", None) not in OpResolverType.__members__:
            raise BadArgument(
                f"experimental_op_resolver_type is an OpResolverType, not {experimental_op_resolver_type!r}"
            )
        settings = Config.of(installation.config_or(config))
        others |= {
            "experimental_delegates": experimental_delegates,
            "experimental_disable_delegate_clustering": experimental_disable_delegate_clustering,
            "experimental_default_delegate_latest_features": experimental_default_delegate_latest_features,
            "experimental_compress_quantization_zero_points": experimental_compress_quantization_zero_points,
            "experimental_disable_delegate_node_fusion": experimental_disable_delegate_node_fusion,
            "experimental_force_delegate_node_profiling": experimental_force_delegate_node_profiling,
        }
        registerers = getattr(self, "_custom_op_registerers", None)
        arguments = {
            "model_path": model_path,
            "model_content": model_content,
            "num_threads": num_threads,
            "experimental_op_resolver_type": experimental_op_resolver_type,
            "experimental_preserve_all_tensors": experimental_preserve_all_tensors,
        }
        self.__make_real = functools.partial(fallback.real_interpreter, arguments | others, registerers)
        self.__resized: dict[int, Sequence[int]] = {}
        try:
            self.__file = Listing(open_catalog(source, settings, num_threads))
            resources = Resources()
            self._neurun_subgraphs = [
                Tensors(self.__file, index, resources, experimental_preserve_all_tensors)
                for index in range(len(self.__file.subgraphs))
            ]
            self.__main = self._neurun_subgraphs[0]
            if installation.falls_back():  # before the program holds a signature's runner, or a tensor
                for index in sorted({0, *(signature.subgraph for signature in self.__file.signatures.values())}):
                    self._neurun_subgraphs[index].check_support()
        except NeurunError as error:
            self.__fall_back(also(error, ValueError))
            return
        others["custom_op_registerers"] = registerers
        if ignored := [name for name, value in others.items() if value]:
            warn(f"{self.__file.origin}: these options of LiteRT are not honoured: {', '.join(ignored)}")

    def allocate_tensors(self) -> None:
        try:
            _as_litert(self.__main.allocate)
        except UnsupportedError as refusal:
            self.__fall_back(refusal).allocate_tensors()

    def __fall_back(self, refusal: NeurunError) -> Any:
        real = fallback.instead(refusal, fallback.LITERT, self.__make_real)
        for resized in self.__resized.items():
            real.resize_tensor_input(*resized)
        fallback.hand_over(self, Interpreter, real)
        return real

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        self.__main.resize(input_index, tensor_size, strict)
        self.__resized[input_index] = list(tensor_size)

    def get_input_details(self) -> list[dict[str, Any]]:
        return [self.__main.details(index) for index in self.__main.inputs]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [self.__main.details(index) for index in self.__main.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        tensors = self.__subgraph(subgraph_index)
        return list(map(tensors.details, range(tensors.count)))

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self.__main.write(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        """A copy of an input, an output or a weight, or with `experimental_preserve_all_tensors` of any tensor."""
        return self.__subgraph(subgraph_index).array(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """A function that gives the tensor itself, so that an input can be written in place."""
        return lambda: self.__main.array(tensor_index)

    def invoke(self) -> None:
        try:  # as `_as_litert`, without its call: a small model takes about a microsecond
            self.__main.invoke()
        except NeurunError as error:
            raise also(error, RuntimeError) from None

    def reset_all_variables(self) -> None:
        """As in LiteRT, this resets the variable tensors of the first subgraph, and leaves resource variables alone."""
        self.__main.reset_variables()

    def num_subgraphs(self) -> int:
        return len(self._neurun_subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for key, signature in self.__file.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> "SignatureRunner":
        if signature_key is None and len(self.__file.signatures) == 1:
            (signature_key,) = self.__file.signatures
        return SignatureRunner(self, signature_key)

    # LiteRT's own tools, and many programs, call these three.

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> dict[str, Any]:
        return self.__subgraph(subgraph_index).details(tensor_index)

    def _get_ops_details(self) -> list[dict[str, Any]]:
        subgraph = self.__file.parsed(0)
        tensors = subgraph.tensors
        return [
            {
                "index": index,
                "op_name": operator.kind,
                "inputs": np.array(operator.inputs, np.int32),
                "outputs": np.array(operator.outputs, np.int32),
                "operand_types": [tensors[each].dtype.type for each in operator.inputs if each >= 0],
                "result_types": [tensors[each].dtype.type for each in operator.outputs if each >= 0],
            }
            for index, operator in enumerate(subgraph.operators)
        ]

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        signatures = self.__file.signatures.items()
        return {key: {"inputs": dict(each.inputs), "outputs": dict(each.outputs)} for key, each in signatures}

    def __subgraph(self, index: int) -> Tensors:
        if not 0 <= index < len(self._neurun_subgraphs):
            raise BadArgument(f"{self.__file.origin}: it has no subgraph {index}")
        return self._neurun_subgraphs[index]


class InterpreterWithCustomOps(Interpreter):
    """The registerers are reported as not honoured, so a model that needs them is refused."""

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **kwargs: Any) -> None:
        self._custom_op_registerers = custom_op_registerers
        super().__init__(**kwargs)


def _as_litert(work: Callable[[], None]) -> None:
    try:
        work()
    except NeurunError as error:
        raise also(error, RuntimeError) from None


class SignatureRunner:
    """Runs one signature on arrays given by keyword, and resizes its inputs to fit them."""

    def __init__(self, interpreter: Interpreter | None = None, signature_key: str | None = None) -> None:
        if not isinstance(interpreter, Interpreter):
            raise BadArgument("a SignatureRunner takes an Interpreter of neurun-py, not one made before install()")
        file = interpreter._neurun_subgraphs[0].file
        if signature_key not in file.signatures:
            known = printable(", ".join(file.signatures)) or "none"
            raise BadArgument(f"{file.origin}: it has no signature {signature_key!r}; it has {known}")
        signature = file.signatures[signature_key]
        self._tensors = interpreter._neurun_subgraphs[signature.subgraph]
        self._inputs = dict(sorted(signature.inputs.items()))
        self._outputs = dict(sorted(signature.outputs.items()))

    def __call__(self, /, **arrays: Any) -> dict[str, np.ndarray]:
        if arrays.keys() != self._inputs.keys():
            raise BadArgument(f"{self._tensors.origin}: the signature takes {list(self._inputs)}, not {list(arrays)}")
        for name, array in arrays.items():
            self._tensors.resize(self._inputs[name], np.shape(array), strict=False)
        try:
            _as_litert(self._tensors.allocate)
        except UnsupportedError as refusal:
            raise fallback.advised(refusal, fallback.LITERT) from None
        for name, array in arrays.items():
            self._tensors.write(self._inputs[name], array)
        _as_litert(self._tensors.invoke)
        return {name: self._tensors.array(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return self._details(self._inputs)

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return self._details(self._outputs)

    def _details(self, indices: Mapping[str, int]) -> dict[str, dict[str, Any]]:
        return {name: self._tensors.details(index) for name, index in indices.items()}
