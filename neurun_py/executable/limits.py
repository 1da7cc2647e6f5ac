"""Sizes past which a model or a config is refused at once. Each is far above any real model."""

MODEL_FILE_BYTES = 8 << 30
TENSOR_BYTES = 4 << 30
ARENA_BYTES = 16 << 30
NODES = 1_000_000
RANK = 16
# Strides, dilations, windows and paddings: keeps every kernel's index arithmetic inside 64 bits.
WINDOW_EXTENT = 1 << 20
# Of one axis that is resized, which takes a table of that length: 23 minutes of audio at 48 kHz.
RESIZE_EXTENT = 1 << 26
TRANSFORM_LENGTH = 1 << 26  # of a Fourier transform, which takes tables of that length too
CONFIG_FILE_BYTES = 16 << 20
CONFIG_NESTING = 16
THREADS = 256
