"""What the compiled backends share: the form of a step, and the kernels that do not depend on a layout."""
