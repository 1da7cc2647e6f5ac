"""Products of 8-bit operands, equal to the definitions in `semantics.quantized` in every bit.

product      what is multiplied: any convolution or matrix product, described as a grouped convolution
rule         the rule for FullyConnected and BatchMatMul
methods      the ways to run a convolution
dense        the choice of a tile, and the staging of input rows
depthwise    the same for a depthwise convolution
sliding      a depthwise convolution that stays in registers
tiling       panels, bands and the workers' shares
bands        the kernel, which runs band by band
tiles        its register tile
offsets      the tables that say where a tile finds its inputs
packing      weights that are known only at run time
input_sums   the correction for weights with a zero point
splitting    exact sums from a byte multiply that saturates
words        bytes joined into the words that a dot product takes
"""
