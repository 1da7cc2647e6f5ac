"""The backend `tosa_ref`: operations run as TOSA graphs on Arm's reference model."""

from neurun_py.backends.tosa_ref.backend import TosaRefBackend

__all__ = ["TosaRefBackend"]
