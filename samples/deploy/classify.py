"""Classify a drawn 7 with a compiled model: python classify.py digits.neurun

It needs only numpy and neurun-py, installed with --no-deps.
"""

import sys

import numpy as np

import neurun_py

image = np.zeros((1, 28, 28, 1), np.float32)
image[0, 6:9, 7:21] = 255
for row in range(9, 24):
    image[0, row, 22 - row // 2 : 25 - row // 2] = 255

session = neurun_py.load_compiled(sys.argv[1])
(scores,) = session.run(image).values()
print(f"It is a {scores.argmax()}")
