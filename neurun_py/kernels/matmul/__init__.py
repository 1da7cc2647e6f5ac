"""Matrix products. A new kernel gets a file here, and its rule a place in `rules`.

    tiles            the register tile, its shapes, and the layout of packed panels

Inputs times a layer's weights, which is also the core of `cpu`'s convolutions:

    fully_connected  the step of a FullyConnected or a 1x1 convolution
    planning         the choice of a tile, the panels and the workers' shares
    product          the kernel
    packing          when weights are packed: at load, or at each run
    bfloat           `precision: bf16`
    experts          weights that each token chooses
    routes           the tokens of each expert, for `experts` and `blocks`
    embedding        rows of a table, which may be a layer's packed weights

Integer weights, with inputs whose scales come at run time:

    panels           the outer loop of all these
    blocks           weights that are quantised in blocks
    lists            rows of bytes, as `byte_tiles` reads them
    byte_tiles       those times 8-bit weights
    dynamic          the step of ONNX's dynamic quantisation
    hybrid           the step of a hybrid .tflite's product
    rounding         `precision: int8`
    patches          the rows of a convolution, for `hybrid` and `rounding`

Two computed tensors:

    strided          matrices that are read and written through transposes
    batched          BatchMatMul
    dots             a matrix times a vector

`quantized` has the products of 8-bit operands. NCHW convolutions broadcast their weights instead of their inputs, so
`acl_like` has tiles of its own.
"""
