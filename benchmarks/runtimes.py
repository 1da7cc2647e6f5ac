"""Each runtime as a function from numpy inputs to numpy outputs, and how they are timed against each other."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.modules["openvino_telemetry"] = None  # OpenVINO then takes its stub, which sends nothing

Run = Callable[[Mapping[str, np.ndarray]], object]

BURST_SECONDS = 0.02
# A peer's workers spin for a while after it returns, and would take a core from whoever is timed next.
PAUSE_SECONDS = 0.06


def neurun(path: Path, threads: int, config: object = None) -> Run:
    import neurun_py

    return neurun_py.load(path, config, threads=threads).run


def litert(path: Path, threads: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    inputs = {details["name"]: details["index"] for details in interpreter.get_input_details()}
    outputs = [details["index"] for details in interpreter.get_output_details()]

    def run(feed: Mapping[str, np.ndarray]) -> object:
        for name, array in feed.items():
            interpreter.set_tensor(inputs[name], array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def onnxruntime(path: Path, threads: int) -> Run:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def openvino(path: Path, threads: int, shapes: Mapping[str, tuple[int, ...]]) -> Run:
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    if model.is_dynamic():
        model.reshape({name: list(shape) for name, shape in shapes.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return request.infer


def native_peer(path: Path) -> tuple[str, Callable[[Path, int], Run]]:
    return ("ONNX Runtime", onnxruntime) if path.suffix == ".onnx" else ("LiteRT", litert)


def interleaved(jobs: Mapping[str, Callable[[], object]], rounds: int, pause: float) -> dict[str, float]:
    """Each job's seconds: the median over the rounds of its median in a burst. The jobs take turns in each round."""
    medians: dict[str, list[float]] = {name: [] for name in jobs}
    for job in jobs.values():
        job()
    for _ in range(rounds):
        for name, job in jobs.items():
            time.sleep(pause)
            job()
            times, end = [], time.perf_counter() + BURST_SECONDS
            while len(times) < 2 or time.perf_counter() < end:
                started = time.perf_counter()
                job()
                times.append(time.perf_counter() - started)
            medians[name].append(statistics.median(times))
    return {name: statistics.median(values) for name, values in medians.items()}
