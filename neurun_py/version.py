import time

__version__ = "0.2.0"
IMPORTED_NS = time.time_ns()  # a file of the package that has changed since may not be the one that runs
