"""Time neurun-py beside its peers, from numpy input to numpy output, and print a Markdown table."""

import argparse
import functools
import importlib.util
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import common
import mnn_peer
import runtimes
from models import Case, cases
from peak import peak_macs_per_second

import neurun_py
from neurun_py.ir import Graph, ops
from neurun_py.runtime import processor
from neurun_py.session import inside

Row = dict[str, Any]

# Beside the runtime that the file was made for.
PEERS = {"openvino": "OpenVINO", "mnn": "MNN"}


def multiply_adds(graph: Graph) -> int:
    """Of the layers that the passes leave, whatever a kernel saves."""
    total = 0
    for node in graph.nodes:
        op, size = node.op, node.outputs[0].type.size
        if isinstance(op, ops.TransposeConv2D):
            total += node.inputs[0].type.size // op.nhwc(node.inputs[0].shape)[3] * node.inputs[1].type.size
        elif isinstance(op, ops.Convolution | ops.FullyConnected):
            total += size * node.inputs[1].type.size // node.inputs[2].type.size
        elif isinstance(op, ops.BatchMatMul):
            total += size * node.inputs[0].shape[-2 if op.transpose_lhs else -1]
    return total


def measure(case: Case, threads: int, arguments: argparse.Namespace) -> Row:
    feed = case.feed()
    session = neurun_py.load(
        case.path, {"backends": [arguments.backend]} if arguments.backend else None, threads=threads
    )
    peer_name, peer = runtimes.native_peer(case.path)
    runs = {"ours": session.run, "native": peer(case.path, threads)}
    expected = dict(zip([spec.name for spec in session.outputs], runs["native"](feed), strict=True))
    others = {
        "openvino": lambda: runtimes.openvino(case.path, threads, {name: x.shape for name, x in feed.items()}),
        "mnn": lambda: mnn_peer.runner(case.path, threads, feed, expected),
    }
    for name in arguments.peers:
        try:
            runs[name] = others[name]()
        except RuntimeError as error:
            print(f"{case.name}: left out {PEERS[name]}: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
    jobs = {name: functools.partial(run, feed) for name, run in runs.items()}
    seconds = runtimes.interleaved(jobs, arguments.rounds, runtimes.PAUSE_SECONDS if threads > 1 else 0)
    row = {"model": case.name, "quantized": case.quantized, "threads": threads, "peer": peer_name, **seconds}
    row["ratio"] = seconds["ours"] / min(value for name, value in seconds.items() if name != "ours")
    row["macs"] = multiply_adds(inside(session).program_for(feed).lowered.graph)
    return row


def cells(row: Row, peak: float) -> list[object]:
    times = [common.milliseconds(row[name]) if name in row else None for name in ("ours", "native", *PEERS)]
    share = row["macs"] / row["ours"] / row["threads"] / peak
    return [row["model"], row["threads"], *times, row["ratio"], f"{share:.0%}"]


def summary(rows: list[Row]) -> list[str]:
    lines = []
    for quantized, threads in sorted({(row["quantized"], row["threads"]) for row in rows}):
        chosen = [row for row in rows if (row["quantized"], row["threads"]) == (quantized, threads)]
        parts = []
        for peer, ratios in (
            ("the fastest peer", [row["ratio"] for row in chosen]),
            (
                "the fastest but MNN",
                [row["ours"] / min(row["native"], row.get("openvino", math.inf)) for row in chosen],
            ),
            ("LiteRT or ONNX Runtime", [row["ours"] / row["native"] for row in chosen]),
        ):
            parts.append(f"{statistics.geometric_mean(ratios):.2f} of {peer} (worst {max(ratios):.2f})")
        lines.append(
            f"{'Quantised' if quantized else 'Float'}, {threads} thread(s), geometric mean: {'; '.join(parts)}"
        )
    return lines


def main() -> None:
    parser = common.parser(__doc__, models=True, threads=[1, 2], rounds=9)
    parser.add_argument("--backend", help="this backend alone, instead of the default placement")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="beside LiteRT or ONNX Runtime")
    parser.add_argument("--json", type=Path, help="write the rows here too; chart.py draws them")
    arguments = parser.parse_args()
    for name, module in (("openvino", "openvino"), ("mnn", "MNN")):
        if name in arguments.peers and not importlib.util.find_spec(module):
            parser.error(f"{module} is not installed; install it, or leave it out of --peers")

    peak = peak_macs_per_second()
    print(f"Target {processor.target().name}; one core's float32 peak is {2 * peak / 1e9:.0f} GFLOP/s")
    header = ["model", "threads", "neurun-py, ms", "LiteRT or ORT", *PEERS.values(), "ratio", "of peak"]
    table, rows = common.Table(*header), []
    for case in cases(arguments.models):
        for threads in arguments.threads:
            rows.append(measure(case, threads, arguments))
            table.row(*cells(rows[-1], peak))
    print("", *summary(rows), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
