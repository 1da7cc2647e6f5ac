"""Cases by number: the same format and number always give the same files and placement."""

from dataclasses import replace

import numpy as np

from support.fuzzing.mutations import mutated
from support.fuzzing.seeds import valid_case

MUTATIONS_OF_A_FILE = 10
IN_NUMPY = {"backends": ["reference"]}
CONFIGS = (
    {"backends": ["cpu", "acl_like", "reference"], "placement": "auto", "threads": 1},
    {"backends": ["acl_like", "cpu", "reference"], "threads": 2},
    {"backends": ["cpu", "reference"], "optimize": False, "threads": 2},
    IN_NUMPY,
)


def numbered_case(format, number, configs=CONFIGS):
    file_number = number // MUTATIONS_OF_A_FILE
    case = mutated(valid_case(format, file_number), format, np.random.default_rng([number, len(format)]))
    # A package brings settings of its own.
    return case if format == "nnpackage" else replace(case, config=configs[file_number % len(configs)])
