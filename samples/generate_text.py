"""Continue a prompt with a language model, and print the tokens as they come.

The folder is one that Optimum or ONNX Runtime GenAI's builder has written, or a copy of one from huggingface.co: a
decoder with a past, its tokenizer.json and its configs. Where it has an encoder too, as T5 does, that gets the prompt.
It needs the packages `tokenizers` and `jinja2`.
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2.sandbox
import numpy as np
from tokenizers import Tokenizer

import neurun_py


def find(folder: Path, *names: str) -> Path | None:
    return next((path for name in names for path in (folder / name, folder / "onnx" / name) if path.is_file()), None)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        sys.exit(f"error: {path}: it is not a JSON object: {error}")


def read_settings(folder: Path) -> dict[str, Any]:
    builder = read_json(folder / "genai_config.json").get("model", {})
    return builder | read_json(folder / "config.json") | read_json(folder / "generation_config.json")


def read_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1 on
    except Exception as error:  # the package raises no narrower class
        sys.exit(f"error: {folder / 'tokenizer.json'}: it cannot be read as a tokenizer: {error}")


def as_chat(folder: Path, prompt: str) -> str | None:
    """The prompt as a user's turn, if the model has a template for that."""
    config, path = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    template = path.read_text(encoding="utf-8") if path.exists() else config.get("chat_template")
    if not isinstance(template, str):
        return None
    tokens = {key: x["content"] if isinstance(x, dict) else x for key, x in config.items() if key.endswith("s_token")}
    # Templates count on these additions to Jinja. The tag `generation` only marks text for training.
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.globals["strftime_now"] = time.strftime
    template = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", re.sub(r"(\{%-?\s*end)generation\b", r"\1if", template))
    try:
        turn = {"role": "user", "content": prompt}
        return jinja.from_string(template).render(tokens, messages=[turn], add_generation_prompt=True)
    except jinja2.TemplateError as error:
        sys.exit(f"error: {folder}: its chat template fails ({error}); --raw leaves it out")


def generate(
    decoder: neurun_py.Session, prompt: list[int], context: dict[str, Any], temperature: float, seed: int | None
) -> Iterator[int]:
    """The stream keeps the caches and other states, and supplies the mask and the positions."""
    stream, rng, ids = decoder.stream(last_logits=True), np.random.default_rng(seed), prompt
    while True:
        logits = stream.run({"input_ids": [ids], **context})["logits"][0, -1]
        # The largest after Gumbel noise is a draw from the softmax.
        ids = [int(np.argmax(logits + temperature * rng.gumbel(size=len(logits)) if temperature else logits))]
        yield ids[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("--model", metavar="FILE", help="the decoder in the folder, such as model_q4.onnx")
    parser.add_argument("--tokens", type=int, default=128, help="the most that it adds")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest token")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--raw", action="store_true", help="do not apply the model's chat template")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    folder = arguments.folder
    if arguments.tokens < 1 or not 0 <= arguments.temperature < np.inf or (arguments.seed or 0) < 0:
        parser.error("--tokens must be 1 or more, and --temperature and --seed 0 or more")
    names = [arguments.model] if arguments.model else ["decoder_model_merged.onnx", "model.onnx"]
    if not (path := find(folder, *names)):
        sys.exit(f"error: {folder}: it has no {' or '.join(names)}")
    settings, tokenizer = read_settings(folder), read_tokenizer(folder)
    chat = None if arguments.raw else as_chat(folder, arguments.prompt)
    if not (prompt := tokenizer.encode(chat or arguments.prompt, add_special_tokens=not chat).ids):
        parser.error("the prompt has no tokens")

    started, decoder, context = time.perf_counter(), neurun_py.load(path, threads=arguments.threads), {}
    inputs = {spec.name for spec in decoder.inputs}
    if "input_ids" not in inputs:
        sys.exit(f"error: {path}: it takes no input_ids; export it with its embeddings")
    if not any(name.startswith("past") for name in inputs) or decoder.outputs[0].name != "logits":
        sys.exit(f"error: {path}: it is no decoder with a past; export it for a task that ends in -with-past")
    if "encoder_hidden_states" in inputs:
        if not (encoder := find(folder, "encoder_model.onnx")) or "decoder_start_token_id" not in settings:
            sys.exit(f"error: {folder}: its decoder needs an encoder_model.onnx and a decoder_start_token_id")
        mask = [[1] * len(prompt)]
        encoded = neurun_py.load(encoder, threads=arguments.threads).run(
            {"input_ids": [prompt], "attention_mask": mask}
        )
        context = {"encoder_hidden_states": encoded["last_hidden_state"], "encoder_attention_mask": mask}
        prompt = [settings["decoder_start_token_id"]]

    ends, tokens, times, shown = np.ravel(settings.get("eos_token_id")).tolist(), [], [], 0
    for token in generate(decoder, prompt, context, arguments.temperature, arguments.seed):
        times.append(time.perf_counter())
        tokens += [] if token in ends else [token]
        is_last = token in ends or len(tokens) == arguments.tokens
        # A character may take several tokens, and until its last it decodes as the replacement character.
        text = tokenizer.decode(tokens).rstrip("" if is_last else "\ufffd")
        print("".join(c for c in text[shown:] if c.isprintable() or c in "\n\t"), end="\n" * is_last, flush=True)
        shown = max(shown, len(text))
        if is_last:
            break
    pace = f", then {1e3 * np.median(np.diff(times)):.1f} ms a token" if len(times) > 1 else ""
    print(f"{len(tokens)} tokens: the first after {times[0] - started:.1f} s{pace}", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (neurun_py.NeurunError, OSError) as error:
        sys.exit(f"error: {error}")
