"""`torch.compile(backend="neurun")` against eager PyTorch and frozen Inductor, on published models from transformers.

Each time is of a whole call of the module, with Dynamo's guards and our check of the weights. The runtimes take turns.
Inductor needs a C++ compiler.
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import common
import runtimes
import torch
import transformers

from neurun_py.pytorch import backend

IMAGE = 1, 3, 224, 224
# Each with its class in transformers, and the shape of its input.
MODELS = {
    "ResNet-50": ("microsoft/resnet-50", "AutoModelForImageClassification", IMAGE),
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (1, 128)),
    "ViT-B": ("google/vit-base-patch16-224", "AutoModelForImageClassification", IMAGE),
    "DistilGPT2": ("distilbert/distilgpt2", "AutoModelForCausalLM", (1, 64)),
}


def calls(name: str) -> dict[str, Callable[[], Any]]:
    repository, kind, shape = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval()
    if shape == IMAGE:
        feed = {"pixel_values": torch.randn(shape)}
    else:
        feed = {"input_ids": torch.randint(1000, 20000, shape), "attention_mask": torch.ones(shape, dtype=torch.int64)}
    modules = {"eager": model, "inductor": torch.compile(model), "ours": torch.compile(model, backend=backend)}
    return {key: functools.partial(module, **feed) for key, module in modules.items()}


def main() -> None:
    arguments = common.parser(__doc__, MODELS, threads=[1, 2], rounds=7).parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        table = common.Table(
            f"model, threads: {threads}", "eager, ms", "over eager", "over Inductor", "error", "first call, s"
        )
        ratios = []
        for name in arguments.names:
            torch.compiler.reset()
            torch.manual_seed(0)
            jobs = calls(name)
            with torch._inductor.config.patch(freezing=True):
                jobs["inductor"]()
            started = time.perf_counter()
            result, first = jobs["ours"]()[0], time.perf_counter() - started
            expected = jobs["eager"]()[0]
            error = (result - expected).abs().max() / expected.abs().max().clamp(min=1)
            seconds = runtimes.interleaved(jobs, arguments.rounds, runtimes.PAUSE_SECONDS)
            ratios.append([seconds["ours"] / seconds[peer] for peer in ("eager", "inductor")])
            table.row(name, common.milliseconds(seconds["eager"]), *ratios[-1], f"{error:.0e}", f"{first:.1f}")
        table.row("geometric mean", "", *map(statistics.geometric_mean, zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
