"""With `install(fallback=True)`, a model that neurun-py refuses runs on the runtime that the program asked for."""

import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from neurun_py.compat import installation
from neurun_py.compat.errors import reworded
from neurun_py.errors import ModelError, NeurunError, UnsupportedError, printable, warn

ONNX_RUNTIME, LITERT = "ONNX Runtime", "LiteRT"

Made = TypeVar("Made")


def instead(refusal: NeurunError, runtime: str, make: Callable[[], Made | None]) -> Made:
    """What `make` loads on the real runtime, or None if that is not installed. Otherwise it raises the refusal."""
    if not (installation.falls_back() and isinstance(refusal, UnsupportedError | ModelError)):
        raise advised(refusal, runtime) from None
    try:
        made = make()
    except Exception as error:  # ONNX Runtime's errors have no other base
        raise reworded(refusal, f"{runtime} refuses it too: {printable(' '.join(str(error).split()))}") from None
    if made is None:
        raise reworded(refusal, f"there is no fallback, since {runtime} is not installed") from None
    cause = "; ".join(map(str.strip, str(refusal).replace(":\n", ": ").splitlines()))
    _warn_once(f"{' '.join(cause.split())}; it runs on {runtime} instead")
    return made


def advised(refusal: NeurunError, runtime: str) -> NeurunError:
    if installation.falls_back() or not isinstance(refusal, UnsupportedError):
        return refusal
    advice = f"to run such a model on {runtime}, give the launcher --fallback, or call install(fallback=True)"
    return reworded(refusal, advice)


# Some clients load their model again for each call.
_warn_once = functools.cache(warn)


def real_session(source: Any, options: Any, *providers: Any, **others: Any) -> Any:
    importlib.import_module("onnxruntime")
    if not (real := installation.displaced("onnxruntime")):
        return None
    # `install` has made each new instance of that class one of ours.
    session = object.__new__(real["InferenceSession"])
    theirs = real_options(options)
    if theirs is not options:
        # ONNX Runtime does not keep these alive.
        arrays = options._edits.initializers
        session._neurun_weights = {name: real["OrtValue"].ortvalue_from_numpy(x) for name, x in arrays.items()}
        for weight in session._neurun_weights.items():
            theirs.add_initializer(*weight)
    session.__init__(source, theirs, *providers, **others)
    return session


def real_options(options: Any) -> Any:
    """ONNX Runtime's own session or run options, which say the same but for initializers."""
    from neurun_py.compat import native_options, session_options  # an `Interpreter` needs neither

    if options is None or native_options.is_native(options):
        return options
    real = installation.displaced("onnxruntime")
    is_for_run = isinstance(options, session_options.RunOptions)
    theirs = real["RunOptions" if is_for_run else "SessionOptions"]()
    for name in (session_options.RunOptions if is_for_run else session_options.SessionOptions).__slots__:
        if not name.startswith("_"):
            value, default = getattr(options, name), getattr(theirs, name)
            setattr(theirs, name, os.fspath(value) if isinstance(default, str) else type(default)(int(value)))
    for entry in options._entries.items():
        (theirs.add_run_config_entry if is_for_run else theirs.add_session_config_entry)(*entry)
    return theirs if is_for_run else _with_additions(theirs, options)


def _with_additions(theirs: Any, options: Any) -> Any:
    for override in options._edits.by_name.items():
        theirs.add_free_dimension_override_by_name(*override)
    for override in options._edits.by_denotation.items():
        theirs.add_free_dimension_override_by_denotation(*override)
    for provider in options._providers:
        theirs.add_provider(*provider)
    for path in options._libraries:
        theirs.register_custom_ops_library(path)
    return theirs


def real_interpreter(arguments: Mapping[str, Any], registerers: Sequence[Any] | None) -> Any:
    if not (real := installation.real_interpreter_module()):
        return None
    given = {name: value for name, value in arguments.items() if value}
    resolver = given.pop("experimental_op_resolver_type").name
    if resolver != "AUTO":
        given["experimental_op_resolver_type"] = real.OpResolverType[resolver]
    if "model_path" in given:
        given["model_path"] = os.fspath(given["model_path"])
    given["experimental_delegates"] = [
        real.load_delegate(each.library, each.options) if hasattr(each, "library") else each
        for each in given.get("experimental_delegates", ())
    ]
    return real.InterpreterWithCustomOps(registerers, **given) if registerers else real.Interpreter(**given)


def hand_over(instance: Any, adapter: type, real: Any) -> None:
    """From now on `real` answers for the adapter's methods, at no cost to other instances. A subclass keeps its own."""
    instance._neurun_real = real
    instance.__class__ = _forwarding(instance.__class__, adapter)


@functools.cache
def _forwarding(cls: type, adapter: type) -> type:
    def forwarded(name: str) -> Any:
        return lambda self, *given, **named: getattr(self._neurun_real, name)(*given, **named)

    names = [name for name, member in vars(adapter).items() if callable(member) and "__" not in name]
    front = type(adapter.__name__, (adapter,), {name: forwarded(name) for name in names})
    return front if cls is adapter else type(cls.__name__, (cls, front), {"__module__": cls.__module__})
