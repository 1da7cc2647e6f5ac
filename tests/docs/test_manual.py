"""The examples of the manual run as written, with the sample model as `model.tflite`."""

import os
import re
import runpy
import shlex
import shutil

import pytest

import neurun_py
from neurun_py.cli import COMMANDS
from neurun_py.config import schema
from neurun_py.executable import limits
from neurun_py.executable.targets import TARGETS
from support.commands import DIGITS, ROOT, SEVEN, install_plug_in, install_toy, neurun


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("name", ["../README", "usage", "cache", "deploying", "configuration", "writing-a-backend"])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    if name == "cache":  # it clears the cache
        os.environ["NEURUN_CACHE_DIR"] = str(tmp_path / "cache")
    install_toy(tmp_path, monkeypatch)
    shutil.copytree(ROOT / "configs", "configs")
    if name == "../README":
        shutil.copytree(DIGITS.parent, DIGITS.parent.relative_to(ROOT))
    else:
        shutil.copy(DIGITS, "model.tflite")
    os.mkdir("photos")
    for target in ("photo.png", "photos/a.png"):
        shutil.copy(SEVEN, target)
    (tmp_path / "labels.txt").write_text("\n".join("0123456789"))

    commands = [shlex.split(line, comments=True) for block in blocks(name, "sh") for line in block.splitlines()]
    assert commands or blocks(name, "python")
    for program, *words in commands:
        if words[0] not in ("bootstrap.py", ".venv/bin/activate"):  # which is how CI starts these very tests
            assert program == "neurun"
            neurun(*words)
    for code in blocks(name, "python"):
        exec(code, {})
    for text in blocks(name, "yaml"):
        (tmp_path / "example.yaml").write_text(text)
        neurun_py.load("model.tflite", "example.yaml")


def test_the_least_backend_passes_its_check(tmp_path, monkeypatch):
    install_plug_in(tmp_path, monkeypatch, "mine", blocks("writing-a-backend", "python")[0], "MyBackend")
    assert neurun("check", "mine").startswith("mine: 2 passed, 0 failed")


def test_the_manual_has_every_command_key_and_limit():
    assert all(f"`{command}`" in page("usage") for command in COMMANDS)
    configuration = page("configuration")
    assert all(f"| `{key}` |" in configuration for key in schema.KEYS)
    assert re.findall(r"\| ([^|]+) \|\n", configuration.partition("## Limits")[2])[1:] == [
        *(f"{size >> 30} GiB" for size in (limits.MODEL_FILE_BYTES, limits.TENSOR_BYTES, limits.ARENA_BYTES)),
        f"{limits.NODES:,}",
        str(limits.RANK),
        f"{limits.WINDOW_EXTENT:,}",
        f"{limits.RESIZE_EXTENT:,}",
        f"{limits.CONFIG_FILE_BYTES >> 20} MiB",
        str(limits.CONFIG_NESTING),
        str(limits.THREADS),
    ]


def test_the_manual_has_every_target():
    assert all(f"`{name}`" in page("deploying") for name in TARGETS)


def test_the_table_of_operations_is_that_of_the_code():
    expected = runpy.run_path(ROOT / "docs" / "make_operations.py")["render"]()
    assert page("operations") == expected, "run `python docs/make_operations.py`"
