"""Every error that a user can cause, and the way to warn."""

from collections.abc import Iterator
from contextlib import contextmanager

# What neurun-py depends on beside numpy, by the names that it imports.
_PACKAGES = {"PIL": "pillow", "charset_normalizer": "charset-normalizer", "yaml": "pyyaml"}
_COMPILER_PACKAGES = {
    **{name: name for name in ("flatbuffers", "llvmlite", "numba", "onnx")},
    **{"circle_schema": "circle-schema", "elftools": "pyelftools", "google": "protobuf"},
}


class NeurunError(Exception):
    """The base of all errors that neurun-py raises on purpose."""


class ModelError(NeurunError):
    """The model cannot be read, or is not a valid model."""


class UnsupportedError(NeurunError):
    """The model is valid, but needs something that no allowed backend has."""


class ConfigError(NeurunError):
    """A config or an option is wrong, or cannot be honoured."""


class InputError(NeurunError):
    """An input has the wrong name, shape, kind or value."""


class BackendError(NeurunError):
    """A backend could not be loaded, or failed while it worked."""


class UnfitInputError(InputError, ModelError):
    """The model is not valid for the shapes or values that the caller chose. Either of the two may be at fault."""

    shapes: object = None  # from the compiler: the range of those for which it fails alike


@contextmanager
def needing_packages() -> Iterator[None]:
    """An install with `--no-deps` runs compiled models. Anything else then says what it lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module in _COMPILER_PACKAGES:
            cause = f"this needs the compiler, and {_COMPILER_PACKAGES[module]} is not installed"
            advice = "install neurun-py with its dependencies (without --no-deps), or compile the model elsewhere"
            raise UnsupportedError(f"{cause}: {advice} and use load_compiled (--compiled)") from None
        if module in _PACKAGES:
            raise UnsupportedError(
                f"this needs a package that is not installed: pip install {_PACKAGES[module]}"
            ) from None
        raise


def warn(message: str, logger: str = "neurun_py") -> None:
    import logging  # a tenth of the time to a first result, which most processes can spare

    logging.getLogger(logger).warning("%s", message)


def printable(text: str) -> str:
    """Text from a model, with control characters escaped so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
