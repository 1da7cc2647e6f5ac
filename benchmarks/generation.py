"""Text generation and transcription against ONNX Runtime: `python benchmarks/generation.py [TABLE ...] [--cases ...]`.

NEURUN_SEQUENCE_MODELS names the folder with `smollm`, `smollm_int4`, `whisper` and `piper`, which speaks for Whisper.
A case may also be the path of any other decoder, with its tokenizer and any encoder beside it. Or it is a decoder
with random weights, which is written to `generated` in that folder: `--cases generated` names those of the manual.

    speed      whole requests, which the runtimes serve by turns
    stream     a token through `session.stream()`, against one read of the stored weights
    accuracy   the distance of the logits from those of ONNX Runtime on the float model
    process    the first tokens and the peak memory of a new process
    flat       the memory of a stream whose caches all slide, as its tokens go by
    external   the peak memory for 500 MB of external weights, at several batch sizes
"""

import argparse
import functools
import itertools
import json
import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import common
import decoding
import generated_decoders
import numpy as np
from decoding import RUNTIMES, Generator, Request, timed
from footprint import footprint, spawn, status_bytes
from generate_text import read_settings, read_tokenizer
from peak import memory_reader
from runtimes import PAUSE_SECONDS
from speak import speak
from transcribe import log_mel, resampled

import neurun_py
from neurun_py.session import inside

MODELS = Path(os.environ.get("NEURUN_SEQUENCE_MODELS", "NEURUN_SEQUENCE_MODELS"))
SMOLLM = {"float": "smollm/model.onnx", "int8": "smollm/model_int8.onnx", "int4": "smollm_int4/model.onnx"}
CASES = [*SMOLLM, *(f"{name}_long" for name in SMOLLM), "whisper"]
RANDOM = [f"{family}_{weights}" for family in generated_decoders.FAMILIES for weights in generated_decoders.WEIGHTS]
GENERATED = [name + length for name in RANDOM if not name.startswith("only") for length in ("", "_long")]
SHORT, LONG, FURTHER = 32, 1000, 24  # tokens
TEXT = common.ROOT / "LICENSE"
# "The old ferry leaves the harbour at seven, and on a clear morning you can see the mountains from the upper deck."
SPOKEN = (
    "ðɪ ˈoʊld fˈɛɹi lˈiːvz ðə hˈɑːɹbɚɹ æt sˈɛvən, ænd ˌɔn ɐ klˈɪɹ mˈɔːɹnɪŋ juː kæn sˈiː ðə mˈaʊntɪnz fɹʌmðɪ ˈʌpɚ dˈɛk."  # noqa: RUF001
)

Row = list[object]


@functools.cache
def request_for(case: str) -> Request:
    if case.startswith("whisper"):
        return _transcription(MODELS / "whisper", is_merged=case != "whisper_split")
    name = case.removesuffix("_long")
    if name in RANDOM:
        family, weights = name.rsplit("_", 1)
        path = generated_decoders.save(family, weights, MODELS / "generated")
        ids = np.random.default_rng(0).integers(generated_decoders.VOCABULARY, size=SHORT if name == case else LONG)
        return Request((path,), ids.tolist(), FURTHER, window=generated_decoders.FAMILIES[family].window)
    path = MODELS / SMOLLM[name] if name in SMOLLM else Path(name)
    text = " ".join(TEXT.read_text().split())
    ids = list(read_tokenizer(path.parent).encode(text).ids)[: SHORT if name == case else LONG]
    if not (encoder := path.with_name("encoder_model.onnx")).exists():
        return Request((path,), ids, FURTHER)
    source = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
    return Request((path,), [read_settings(path.parent)["decoder_start_token_id"]], FURTHER, encoder, source)


def _transcription(folder: Path, is_merged: bool) -> Request:
    voice, settings = MODELS / "piper" / "en_US-ljspeech-medium.onnx", read_settings(folder)
    manner = json.loads(Path(f"{voice}.json").read_bytes())
    manner["inference"] |= {"noise_scale": 0.0, "noise_w": 0.0}
    audio = resampled(speak(neurun_py.load(voice), manner, SPOKEN, 0, 1.0), manner["audio"]["sample_rate"])
    task = settings["lang_to_id"]["<|en|>"], settings["task_to_id"]["transcribe"], settings["no_timestamps_token_id"]
    names = ["decoder_model_merged"] if is_merged else ["decoder_model", "decoder_with_past_model"]
    decoders, source = tuple(folder / f"{name}.onnx" for name in names), {"input_features": log_mel(audio, 80)}
    return Request(
        decoders, [settings["decoder_start_token_id"], *task], FURTHER, folder / "encoder_model.onnx", source
    )


def speed(arguments: argparse.Namespace) -> Iterator[Row]:
    yield ["case", "threads", "first token, ms", "peer", "further token, ms", "peer", "whole, ms", "peer", "ratio"]
    for threads in arguments.threads:
        ratios = []
        for case in arguments.cases:
            request = request_for(case)
            generators = [Generator(runtime, request, threads) for runtime in RUNTIMES]
            seconds = np.zeros((arguments.rounds, len(RUNTIMES), request.further + 1))
            for generator in generators:
                list(generator.logits(request._replace(further=2)))
            for turn, number in np.ndindex(seconds.shape[:2]):
                time.sleep(PAUSE_SECONDS)
                seconds[turn, number] = timed(generators[number].logits(request))
            parts = [1e3 * np.median(x, axis=0) for x in (seconds[..., 0], seconds[..., 1:].mean(2), seconds.sum(2))]
            ratios.append(parts[2][0] / parts[2][1])
            yield [case, threads, *(f"{x:.1f}" for x in np.ravel(parts)), f"{ratios[-1]:.2f}"]
        yield ["geometric mean", threads, *[""] * 6, f"{statistics.geometric_mean(ratios):.2f}"]


def stream(arguments: argparse.Namespace) -> Iterator[Row]:
    yield [
        "case",
        "threads",
        "stored weights, MB",
        "one read, ms",
        "a token, ms",
        "ratio",
        "share of the memory's rate",
    ]
    for case in [case for case in arguments.cases if not request_for(case).encoder]:
        for threads in arguments.threads:
            request, samples = request_for(case), []
            session = neurun_py.load(request.decoders[0], threads=threads)
            each = session.stream()
            each.run([request.prompt]), each.run([request.prompt[:1]])
            nbytes = sum(array.nbytes for array in inside(session).plans.plans[-1].executable.arrays)
            read = memory_reader(nbytes, threads)
            for _ in range(arguments.rounds):
                each.reset()
                each.run([request.prompt])
                seconds = timed(each.run([[token]]) for token in request.prompt[: request.further])
                time.sleep(PAUSE_SECONDS)
                samples.append((read(), statistics.median(seconds)))
            floor, token = 1e3 * np.median(samples, axis=0)
            yield [case, threads, nbytes // 10**6, *(f"{x:.2f}" for x in (floor, token, token / floor, floor / token))]


def accuracy(arguments: argparse.Namespace) -> Iterator[Row]:
    """A quantised model gets the float model's tokens, so that all logits follow from the same text."""
    yield ["case", "largest error", "peer", "RMS error", "peer", "same likeliest token", "peer"]
    threads = arguments.threads[-1]

    @functools.cache
    def expected_for(case: str) -> np.ndarray:
        return np.array(list(Generator(RUNTIMES[1], request_for(case), threads).logits(request_for(case))))

    for case in arguments.cases:
        request, exact = request_for(case), f"float{case[4:]}" if case[:4] in SMOLLM else case
        expected = expected_for(exact)
        tokens = [] if case == exact else expected.argmax(axis=1).tolist()
        ours = np.array(list(Generator(RUNTIMES[0], request, threads).logits(request, tokens)))
        peer = np.array(list(Generator(RUNTIMES[1], request, threads).logits(request, tokens))) if tokens else expected
        largest = [f"{np.abs(x - expected).max() / np.abs(expected).max():.2g}" for x in (ours, peer)]
        spread = [f"{np.linalg.norm(x - expected) / np.linalg.norm(expected):.3g}" for x in (ours, peer)]
        same = [f"{(x.argmax(axis=1) == expected.argmax(axis=1)).sum()} of {len(x)}" for x in (ours, peer)]
        yield [case, *largest, *spread, *same]


def process(arguments: argparse.Namespace) -> Iterator[Row]:
    yield ["case", "threads", "first token, s", "peer", "second token, s", "peer", "peak memory, MB", "peer"]

    def sample(runtime: str, threads: int, request: Request) -> tuple[float, float, float]:
        started = time.time()
        line = spawn([decoding.__file__, runtime, str(threads)], pickle.dumps(tuple(request)))[1]
        first, second, peak = map(float, line.split())
        return first - started, second - started, peak / 1e6

    for case in arguments.cases:
        for threads in arguments.threads:
            rounds = [[sample(x, threads, request_for(case)) for x in RUNTIMES] for _ in range(arguments.rounds)]
            *seconds, ours, peer = np.median(rounds, axis=0).T.ravel()
            yield [case, threads, *(f"{x:.2f}" for x in seconds), round(ours), round(peer)]


def _save_layers(path: Path, layers: int, width: int) -> None:
    import onnx
    import onnx.parser

    body = " ".join(f"p{n} = MatMul (x{n}, w{n}) x{n + 1} = Relu (p{n})" for n in range(layers))
    graph = f"layers (float[batch, {width}] x0) => (float[batch, {width}] x{layers}) {{ {body} }}"
    model, rng = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}'), np.random.default_rng(0)
    for number in range(layers):
        weights = (rng.random((width, width), np.float32) - 0.5) * np.float32(5 / width**0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{number}"))
    onnx.save(model, path, save_as_external_data=True, location="weights")


def external(arguments: argparse.Namespace) -> Iterator[Row]:
    yield ["batch sizes", "peak memory, MB", "peer"]
    with tempfile.TemporaryDirectory() as folder:
        _save_layers(path := Path(folder, "layers.onnx"), layers=30, width=2048)
        for batches in ([1], [8], [128], [1, 2, 8, 32, 128]):
            feeds = [{"x0": np.ones((batch, 2048), np.float32)} for batch in batches]
            footprint("neurun", path, arguments.threads[-1], *feeds, repeats=1)  # it fills the cache
            peaks = [footprint(x, path, arguments.threads[-1], *feeds, repeats=1)[1] for x in ("neurun", "onnxruntime")]
            yield [", ".join(map(str, batches)), *(round(peak / 1e6) for peak in peaks)]


def flat(arguments: argparse.Namespace) -> Iterator[Row]:
    yield ["tokens", "resident memory, MB", "a token, ms"]
    each = neurun_py.load(request_for("only_windowed_int4").decoders[0], threads=arguments.threads[-1]).stream()
    for done, tokens in itertools.pairwise((0, 1000, 2000, 4000, 8000, 16000)):
        seconds = timed(each.run([[token]]) for token in range(done, tokens))
        yield [tokens, round(status_bytes("VmRSS") / 1e6), f"{1e3 * statistics.mean(seconds):.2f}"]


TABLES = {table.__name__: table for table in (speed, stream, accuracy, process, flat, external)}


def main() -> None:
    parser = common.parser(__doc__, TABLES, threads=[1, 2], rounds=3)
    parser.add_argument(
        "--cases",
        nargs="+",
        default=CASES,
        help=f"{', '.join(CASES)}, whisper_split, generated, PATH[_long], or one such as {GENERATED[1]}",
    )
    arguments = parser.parse_args()
    arguments.cases = [case for name in arguments.cases for case in (GENERATED if name == "generated" else [name])]
    for name in arguments.names:
        rows = TABLES[name](arguments)
        table = common.Table(*map(str, next(rows)))
        for row in rows:
            table.row(*row)


if __name__ == "__main__":
    main()
