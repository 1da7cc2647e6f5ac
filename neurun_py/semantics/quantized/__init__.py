"""The quantised definitions. They equal LiteRT's reference kernels in every bit."""
