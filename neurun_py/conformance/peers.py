"""ONNX Runtime and LiteRT, for `neurun compare --against`."""

import contextlib
import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from neurun_py.errors import BackendError, ConfigError, NeurunError, printable
from neurun_py.files.model_files import ModelFiles, format_of

Arrays = Mapping[str, np.ndarray]


class Peer(ABC):
    name: ClassVar[str]
    module: ClassVar[str]
    package: ClassVar[str]
    format: ClassVar[str]

    def __init__(self, files: ModelFiles, model: Any, feed: Arrays, threads: int) -> None:
        self._files, self._model, self._feed, self._threads = files, model, feed, threads
        self._content = bytes(files.main.content())
        if format_of(self._content[:8]) != self.format:
            raise ConfigError(f"{files.origin}: --against: {self.name} runs only .{self.format} models")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            self._library = importlib.import_module(self.module)
        except ImportError as error:
            raise ConfigError(f"--against needs {self.name} ({error}); pip install {self.package}") from None

    @abstractmethod
    def usual(self) -> Callable[[], Arrays]:
        """A run of the model with the peer's defaults. It gives the outputs."""

    def exact(self) -> Arrays | None:
        """The outputs by the peer's reference kernels, where it has such, and they can run the model."""
        return None

    @abstractmethod
    def tensors(self, names: Collection[str]) -> Arrays:
        """Those of these inner tensors that the peer can show."""

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except NeurunError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no other base
            reason = printable(" ".join(str(error).split()))
            raise BackendError(f"{self._files.origin}: {self.name} cannot run it: {reason}") from None


class OnnxRuntime(Peer):
    name, module, package, format = "ONNX Runtime", "onnxruntime", "onnxruntime", "onnx"

    def usual(self) -> Callable[[], Arrays]:
        return self._runner(self._content)

    def tensors(self, names: Collection[str]) -> Arrays:
        import onnx

        model = onnx.ModelProto.FromString(self._content)
        outputs = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
        return self._runner(model.SerializeToString())()

    def _runner(self, content: bytes) -> Callable[[], Arrays]:
        options = self._library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        data = {location: np.frombuffer(x.content(), np.uint8) for location, x in self._files.data_files.items()}
        if data:
            sizes = [array.size for array in data.values()]
            options.add_external_initializers_from_files_in_memory(list(data), list(data.values()), sizes)
        session = self._library.InferenceSession(content, options, ["CPUExecutionProvider"])
        names, feed = [output.name for output in session.get_outputs()], dict(self._feed)
        return lambda: dict(zip(names, session.run(names, feed), strict=True))


class LiteRt(Peer):
    name, module, package, format = "LiteRT", "ai_edge_litert.interpreter", "ai-edge-litert", "tflite"

    def usual(self) -> Callable[[], Arrays]:
        return self._runner(self._output_names())

    def exact(self) -> Arrays | None:
        try:
            return self._runner(self._output_names(), **self._reference())()
        except RuntimeError:  # some custom operators are XNNPACK's alone
            return None

    def tensors(self, names: Collection[str]) -> Arrays:
        return self._runner(names, experimental_preserve_all_tensors=True, **self._reference())()

    def _output_names(self) -> list[str]:
        return [spec.name for spec in self._model.outputs]

    def _reference(self) -> dict[str, Any]:
        return {"experimental_op_resolver_type": self._library.OpResolverType.BUILTIN_REF}

    def _runner(self, names: Collection[str], **options: Any) -> Callable[[], Arrays]:
        indices = {tensor.name: tensor.index for tensor in self._model.subgraph.tensors}
        interpreter = self._library.Interpreter(model_content=self._content, num_threads=self._threads, **options)
        feed = {indices[name]: array for name, array in self._feed.items()}
        for details in interpreter.get_input_details():
            if tuple(details["shape"]) != (shape := feed[details["index"]].shape):
                interpreter.resize_tensor_input(details["index"], shape)
        interpreter.allocate_tensors()

        def run() -> Arrays:
            for index, array in feed.items():
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            found = {}
            for name in names:
                try:
                    found[name] = interpreter.get_tensor(indices[name])
                except ValueError:  # an empty tensor has no memory
                    if (details := interpreter._get_tensor_details(indices[name], 0))["shape"].all():
                        raise
                    found[name] = np.empty(details["shape"], details["dtype"])
            return found

        return run


PEERS: dict[str, type[Peer]] = {"onnxruntime": OnnxRuntime, "litert": LiteRt}
