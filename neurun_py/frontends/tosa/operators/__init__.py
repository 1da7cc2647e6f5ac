"""One converter for each family of TOSA operators."""

from neurun_py.frontends.tosa.operators import elementwise, integer, movement, reduction, rescale, resize, windows

__all__ = ["elementwise", "integer", "movement", "reduction", "rescale", "resize", "windows"]
