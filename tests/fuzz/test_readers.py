"""A slice of the fuzzer: a damaged file gives a result or a NeurunError. And the fuzzer notices when it does not."""

import ctypes
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from support.fuzzing.campaign import CONFIGS, IN_NUMPY, numbered_case
from support.fuzzing.seeds import valid_case
from support.fuzzing.worker import FAILED, MEMORY_BYTES, RAN, REFUSED, Worker
from support.shared import seeds
from support.tosa import needs_tosa

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its limits and guards are Linux's")

FORMATS = ["tflite", "tflite-state", "circle", "onnx", pytest.param("tosa", marks=needs_tosa), "nnpackage", "yaml"]
FORMATS += ["onnx-decoder", "onnx-composed", "tflite-composed"]
# Compiling kernels would take most of the time, so only some files go to the fast backends here.
MOSTLY_NUMPY = (*CONFIGS[:2], *[IN_NUMPY] * 18)


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


@pytest.mark.parametrize("format", FORMATS)
def test_the_files_are_valid_before_they_are_damaged(format, worker):
    for number in range(4):
        case = valid_case(format, number)
        assert worker(case if format == "nnpackage" else replace(case, config=IN_NUMPY)).kind == RAN


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_gives_a_result_or_a_clear_error(format, worker):
    outcomes = {number: worker(numbered_case(format, number, MOSTLY_NUMPY)) for number in seeds(200)}
    assert {number: outcome.detail for number, outcome in outcomes.items() if outcome.kind == FAILED} == {}
    counts = Counter(outcome.kind for outcome in outcomes.values())
    assert counts[RAN] and counts[REFUSED]


@pytest.mark.parametrize(
    ("action", "argument", "sign"),
    [
        (int, "text", "ValueError"),
        (ctypes.string_at, 8, "SIGSEGV"),
        (np.ones, MEMORY_BYTES // 4, "MemoryError"),
        (eval, "any(False for _ in iter(int, 1))", "SIGPROF"),
    ],
)
def test_the_worker_reports_exceptions_signals_greed_and_hangs(action, argument, sign):
    with Worker(action, cpu_seconds=0.5) as worker:
        outcome = worker(argument)
    assert outcome.kind == FAILED and sign in outcome.detail
