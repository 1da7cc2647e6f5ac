"""The cache on disk: kernels, executables with their weights, and the private copies of large model files.

All of it is disposable. An entry that is missing, damaged or not to be trusted counts as absent.
"""
