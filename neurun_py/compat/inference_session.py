"""ONNX Runtime's `InferenceSession`, over a neurun-py session."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from neurun_py.compat import fallback, installation, onnx_loading, session_options
from neurun_py.compat.environment import PROVIDER, report
from neurun_py.compat.errors import BadArgument, also, invalid_argument
from neurun_py.compat.session_options import SessionOptions
from neurun_py.compat.values import IOBinding, OrtValue, type_name, unwrapped
from neurun_py.config import Config, ConfigLike
from neurun_py.errors import InputError, NeurunError, UnsupportedError, printable
from neurun_py.executable.specs import TensorSpec
from neurun_py.runtime.cores import default_threads
from neurun_py.session import Session, inside
from neurun_py.session.loaded import LoadedModel

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    def __hash__(self) -> int:
        return hash(self.name)


class _Output(NodeArg):
    """Most clients want only the name, and inferring the rest takes longer than loading many a model."""

    def __init__(self, name: str, describe: Callable[[], NodeArg]) -> None:
        vars(self).update(name=name, _describe=functools.cache(describe))

    def __getattr__(self, field: str) -> Any:
        if field not in ("type", "shape"):
            raise AttributeError(field)
        return getattr(self._describe(), field)

    def __eq__(self, other: object) -> bool:
        return self._describe() == other

    __hash__ = NodeArg.__hash__

    def __repr__(self) -> str:
        return repr(self._describe())

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeArg, (self.name, self.type, self.shape)


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0


class _Gives:
    """An attribute that gives what a method does. Unlike a property, it lets a subclass assign its own value."""

    def __init__(self, method: Callable[[Any], Any]) -> None:
        self._method = method

    def __get__(self, session: Any, owner: type | None = None) -> Any:
        return self if session is None else self._method(session)


class InferenceSession:
    """Takes ONNX Runtime's arguments, and `config` as `neurun_py.load` does.

    Errors are `NeurunError`s, and also of the class that ONNX Runtime raises. An option that cannot be honoured is
    reported as a warning on the logger `neurun_py`.
    """

    # Clients derive from it, and may use any name that ONNX Runtime's class leaves free. Hence the private names.

    __real: Any = None  # ONNX Runtime's own session, after a fallback
    __make_real: Callable[[], Any] | None = None

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        config: ConfigLike = None,
        **others: Any,
    ) -> None:
        options = sess_options or SessionOptions()
        settings = session_options.with_options(Config.of(installation.config_or(config)), options)
        edits = onnx_loading.edits_of(options, path_or_bytes)
        self.__options = options
        # Clients read these two of ONNX Runtime's private attributes.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if self._model_path is None else None
        self.__make_real = functools.partial(
            fallback.real_session, path_or_bytes, options, providers, provider_options, **others
        )
        try:
            self.__adopt(onnx_loading.load(path_or_bytes, settings, edits))
        except NeurunError as refusal:
            self._neurun_origin = onnx_loading.origin_of(path_or_bytes)
            self.__fall_back(refusal)
            return
        others.pop("enable_fallback", None)  # see `disable_fallback`
        ignored = [
            *session_options.ignored_options(options),
            *session_options.ignored_providers(providers, provider_options),
        ]
        if options.optimized_model_filepath:
            source = bytes(self.__loaded.catalog.compiler.files.main.content()) if edits else path_or_bytes
            if onnx_loading.write_optimised(source, options, others.get("disabled_optimizers")):
                others.pop("disabled_optimizers", None)
            else:
                ignored.append(f"optimized_model_filepath={options.optimized_model_filepath}")
        self.__report([*ignored, *others])

    def __fall_back(self, refusal: NeurunError) -> None:
        if not self.__make_real:
            raise refusal from None
        self.__real = fallback.instead(refusal, fallback.ONNX_RUNTIME, self.__make_real)

    def __adopt(self, session: Session) -> None:
        self.session = self.__session = session
        self._neurun_origin = self.__loaded.origin
        self.__output_names = [spec.name for spec in session.outputs]
        self.__input_types = {spec.name: spec.dtype for spec in (*session.inputs, *self.__loaded.interface.overridable)}
        self.__scalars = {x.name for x in session.inputs if not x.shape} - set(self.__loaded.interface.any_rank)
        self.__reported: set[str] = set()  # entries of run options

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_neurun_origin" not in state:  # an older pickle
            self.__options, self._model_path, self._model_bytes = state["_options"], None, None
            self.__adopt(state["session"])

    @property
    def __loaded(self) -> LoadedModel:
        return inside(self.__session)

    def get_inputs(self) -> list[NodeArg]:
        return self.__real.get_inputs() if self.__real else [_node_arg(spec) for spec in self.__session.inputs]

    def get_outputs(self) -> list[NodeArg]:
        if self.__real:
            return self.__real.get_outputs()

        def described(number: int) -> NodeArg:
            return _node_arg(self.__outputs[number])

        return [_Output(name, functools.partial(described, n)) for n, name in enumerate(self.__output_names)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        if self.__real:
            return self.__real.get_overridable_initializers()
        return [_node_arg(spec) for spec in self.__loaded.interface.overridable]

    def get_modelmeta(self) -> ModelMetadata:
        if self.__real:
            return self.__real.get_modelmeta()
        return ModelMetadata(custom_metadata_map=dict(self.__session.metadata), **self.__loaded.interface.header)

    def get_session_options(self) -> Any:
        return self.__options

    def get_providers(self) -> list[str]:
        return self.__real.get_providers() if self.__real else [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self.__real.get_provider_options() if self.__real else {PROVIDER: {}}

    # Clients read ONNX Runtime's private attributes.
    _inputs_meta = _Gives(get_inputs)
    _outputs_meta = _Gives(get_outputs)
    _overridable_initializers = _Gives(get_overridable_initializers)
    _model_meta = _Gives(get_modelmeta)
    _sess_options = _Gives(get_session_options)
    _providers = _Gives(get_providers)
    _provider_options = _Gives(get_provider_options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        if self.__real:
            self.__real.set_providers(providers, provider_options)
        else:
            self.__report(list(session_options.ignored_providers(providers, provider_options)))

    def disable_fallback(self) -> None:
        """ONNX Runtime falls back from a failing provider to the CPU. With only the CPU, a run is never retried."""

    def enable_fallback(self) -> None:
        """See `disable_fallback`."""

    def end_profiling(self) -> str:
        """No file name, as from ONNX Runtime with profiling off. `enable_profiling` is reported as not honoured."""
        return self.__real.end_profiling() if self.__real else ""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[np.ndarray]:
        """The named outputs, or with no names all of them."""
        return self.__run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[OrtValue]:
        return [OrtValue(array) for array in self.__run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[np.ndarray], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread runs the model and then `callback(results, user_data, error)`. Success is an empty error."""
        if missing := [spec.name for spec in InferenceSession.get_inputs(self) if spec.name not in input_feed]:
            raise invalid_argument(f'{self._neurun_origin}: no array was given for "{printable(missing[0])}"')
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, problem = self.__run(output_names, feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error) or repr(error)
            try:
                callback(results, user_data, problem)
            except Exception:
                import logging

                logging.getLogger("neurun_py").exception(f"{self._neurun_origin}: the callback of run_async failed")

        _async_threads(os.getpid()).submit(work)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding._run(self, lambda names, feed: self.__run(names, feed, run_options))

    def __run(self, names: Sequence[str] | None, feed: Mapping[str, Any], options: Any) -> list[np.ndarray]:
        """Apart from `run`, which a client's subclass may wrap."""
        if self.__real:
            arrays = {name: unwrapped(value) for name, value in feed.items()}
            return self.__real.run(names, arrays, fallback.real_options(options))
        if options is not None:
            self.__heed(options)
        try:
            results = self.__runner.run(self.__as_arrays(feed) if hasattr(feed, "items") else feed)
        except NeurunError as error:
            if isinstance(error, InputError):
                raise also(BadArgument(*error.args), "InvalidArgument", "Fail", "RuntimeException") from None
            if not isinstance(error, UnsupportedError):
                raise also(error, "RuntimeException", "Fail") from None
            self.__fall_back(also(error, "NotImplemented", "Fail"))  # some refusals depend on the shapes
            return self.__run(names, feed, options)
        try:
            return [results[name] for name in names or self.__output_names]
        except KeyError as error:
            name, known = printable(str(error.args[0])), printable(", ".join(results))
            raise invalid_argument(
                f'{self._neurun_origin}: it has no output "{name}"; its outputs are {known}'
            ) from None

    def __heed(self, options: Any) -> None:
        if options.terminate:
            raise also(InputError(f"{self._neurun_origin}: the run options ask to terminate"), "Fail")
        if new := [entry for entry in session_options.entries(options) if entry not in self.__reported]:
            self.__reported.update(new)
            self.__report(new, options.log_severity_level)

    def __as_arrays(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        arrays = dict(feed)
        for name, value in feed.items():
            if value is None:  # as if it were not there
                del arrays[name]
            elif type(value) is not np.ndarray:
                arrays[name] = value = _as_array(value, self.__input_types.get(name))
            # ONNX Runtime does not check the shape of a scalar, and clients give it as a list of one.
            if name in self.__scalars and isinstance(value, np.ndarray) and value.size == 1:
                arrays[name] = value.reshape(())
        return arrays

    @functools.cached_property
    def __outputs(self) -> Sequence[TensorSpec]:
        known = self.__session.outputs
        if all(map(_is_fixed, known)):
            return known
        inferred = onnx_loading.inferred_outputs(self.__loaded)
        return [x if _is_fixed(x) else other for x, other in zip(known, inferred, strict=True)]

    @functools.cached_property
    def __runner(self) -> Any:
        """ONNX Runtime's seeded generators go on from run to run."""
        if not self.__loaded.variables or self.__loaded.interface.resizable:
            return self.__session
        from neurun_py.session.stream import Stream

        return Stream(self.__loaded, ())

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts its generators afresh, as a new session does."""
        return {name: value for name, value in vars(self).items() if name != "_InferenceSession__runner"}

    def __report(self, ignored: Sequence[str], severity: int = -1) -> None:
        report(self._neurun_origin, ignored, self.__options.log_severity_level if severity < 0 else severity)


def _as_array(value: Any, dtype: np.dtype | None) -> Any:
    """A list has no type of its own, so whole numbers in one serve for floats and booleans too."""
    if dtype is None or not isinstance(value, list | tuple):
        return unwrapped(value)
    try:
        array = np.asarray(value)
    except ValueError:
        return value  # the session puts that into words
    is_exact = array.dtype.kind == "b" or not array.size or (array.dtype.kind == "i" and dtype.kind in "fb")
    return array.astype(dtype) if is_exact else array


def _is_fixed(spec: TensorSpec) -> bool:
    """No shape at all may be one that the file does not declare."""
    return bool(spec.shape) and all(isinstance(extent, int) for extent in spec.shape)


def _node_arg(spec: TensorSpec) -> NodeArg:
    return NodeArg(spec.name, type_name(spec.dtype), list(spec.shape))


@functools.cache
def _async_threads(process: int) -> "ThreadPoolExecutor":
    """A forked child has none of its parent's threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(default_threads(), "neurun-async")
