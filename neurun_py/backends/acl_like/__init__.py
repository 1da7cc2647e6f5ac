"""The `acl_like` backend: NCHW kernels, with the vector along the pixels."""

from neurun_py.backends.acl_like import convolution, depthwise, pooling, quantized, resize, transposed
from neurun_py.backends.compiled import CompiledBackend
from neurun_py.ir import Layout
from neurun_py.kernels import rules


class AclLikeBackend(CompiledBackend):
    name = "acl_like"
    layouts = (Layout.NCHW,)
    rules = (
        convolution.RULE,
        depthwise.RULE,
        transposed.RULE,
        pooling.RULE,
        resize.RULE,
        *quantized.RULES,
        *rules.RULES,
    )
