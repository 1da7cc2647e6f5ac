"""One loop of greedy decoding over `InferenceSession.run`, for either runtime. As a program, it is a new process's."""

import os
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from footprint import peak_bytes

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

RUNTIMES = ("neurun-py", "ONNX Runtime")


class Request(NamedTuple):
    decoders: tuple[Path, ...]  # one for all steps, or one for the prompt and one for further tokens
    prompt: Sequence[int]
    further: int  # tokens after the first
    encoder: Path | None = None
    source: dict[str, np.ndarray] | None = None  # the encoder's inputs
    window: int = 0  # the length of a sliding cache


def open_session(runtime: str, path: Path, threads: int) -> Any:
    if runtime == RUNTIMES[0]:
        from neurun_py.compat import InferenceSession, SessionOptions
    else:
        from onnxruntime import InferenceSession, SessionOptions
    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return InferenceSession(str(path), options, ["CPUExecutionProvider"])


def _is_past(spec: Any) -> bool:
    return spec.name.startswith(("past_key_values.", "past."))


class Generator:
    def __init__(self, runtime: str, request: Request, threads: int) -> None:
        self.encoder = request.encoder and open_session(runtime, request.encoder, threads)
        self.decoders = [open_session(runtime, path, threads) for path in request.decoders]
        self._inputs = [[x.name for x in each.get_inputs()] for each in self.decoders]
        pasts = {x.name.split(".", 1)[1]: x for each in self.decoders for x in each.get_inputs() if _is_past(x)}
        fed = {f"present.{name}": x.name for name, x in pasts.items()}
        self._outputs = [[fed.get(x.name, x.name) for x in each.get_outputs()] for each in self.decoders]
        sizes = {"past_sliding_length": request.window}
        self._empty = {
            x.name: np.zeros([n if isinstance(n, int) else sizes.get(n, 0) for n in (1, *x.shape[1:])], np.float32)
            for x in filter(_is_past, self.decoders[0].get_inputs())
        }

    def logits(self, request: Request, forced: Sequence[int] = ()) -> Iterator[np.ndarray]:
        """Those of each step's last position. The next token is the likeliest, or else the next of `forced`."""
        arrays, ids, past = dict(self._empty), request.prompt, 0
        if self.encoder and request.source:
            arrays["encoder_hidden_states"] = self.encoder.run(None, request.source)[0]
            arrays["encoder_attention_mask"] = request.source.get("attention_mask")
        for step in range(request.further + 1):
            which, total = -1 if step else 0, past + len(ids)
            arrays["input_ids"], arrays["attention_mask"] = np.array([ids]), np.ones((1, total), np.int64)
            arrays["position_ids"], arrays["use_cache_branch"] = np.arange(past, total)[None], np.array([step > 0])
            results = self.decoders[which].run(None, {name: arrays[name] for name in self._inputs[which]})
            named = zip(self._outputs[which], results, strict=True)
            arrays |= {name: x for name, x in named if not (step and ".encoder." in name)}
            logits = arrays.pop("logits")[0, -1].copy()
            ids, past = [forced[step] if forced else logits.argmax()], total
            del results, named
            yield logits


def timed(steps: Iterator[object]) -> list[float]:
    seconds, started = [], time.perf_counter()
    for _ in steps:
        seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
    return seconds


if __name__ == "__main__":
    given = Request(*pickle.load(sys.stdin.buffer))
    steps = Generator(sys.argv[1], given, int(sys.argv[2])).logits(given)
    moments = [time.time() for _ in steps]
    print(moments[0], moments[min(1, given.further)], peak_bytes(), flush=True)
