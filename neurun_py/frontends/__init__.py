"""Readers: a file becomes a `Model`, from which graphs are built."""

from neurun_py.files import Source, open_model
from neurun_py.frontends.formats import parse
from neurun_py.frontends.model import Binding, Model, ValueNeeded

__all__ = ["Binding", "Model", "ValueNeeded", "parse", "read"]


def read(source: Source) -> Model:
    """Read a model from a path or from bytes."""
    return parse(open_model(source))
