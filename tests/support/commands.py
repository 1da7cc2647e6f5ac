"""Runs the `neurun` command, and installs plug-ins for the length of a test."""

import io
import os
import subprocess
import sys
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from neurun_py import load
from neurun_py.cli import main
from neurun_py.cli.files import located

ROOT = Path(__file__).resolve().parents[2]
DIGITS, SEVEN = located("sample:digits.tflite"), located("sample:seven.png")
MIXED = ROOT / "configs" / "mixed.yaml"
IN_NUMPY = ("--config", ROOT / "configs" / "reference.yaml")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def attempt(*words):
    """Run the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def neurun(*words):
    """The stdout of a command that must succeed."""
    outcome = attempt(*words)
    assert outcome.status == 0, outcome
    return outcome.out


def refusal(*words):
    """The one error of a command that must fail."""
    outcome = attempt(*words)
    assert (outcome.status, outcome.out, outcome.err.count("error:")) == (2, "", 1), outcome
    return outcome.err.partition("error: ")[2].strip()


def placed(config):
    """The backend of each of the sample model's nodes, by index."""
    steps = load(DIGITS, config).describe()["steps"]
    return {node: s["backend"] for s in steps if s.get("node") is not None for node in (s["node"], *s["fused"])}


def start_python(*words, wrapper=(), **options):
    """A new process that imports this checkout. `wrapper` is a command that starts it."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [*wrapper, sys.executable, *map(str, words)], env={**os.environ, "PYTHONPATH": path}, **pipes, **options
    )


def python(*words, **options):
    process = start_python(*words, **options)
    out, err = process.communicate(timeout=600)
    return Outcome(process.returncode, out, err)


def call_with(variables, *functions):
    """Call functions of a test's file in a new process with these variables, such as another target."""
    path = Path(functions[0].__code__.co_filename)
    code = f"import {path.stem} as module\n" + "".join(f"module.{each.__name__}()\n" for each in functions)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(path.parent), *sys.path]), **variables}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def install_plug_in(folder, monkeypatch, name, source, backend="Plug", group="neurun_py.backends"):
    """Lay out a package as pip would, with `backend` in `source` as its entry point."""
    module = f"plug_in_{name.replace('.', '_')}"
    (folder / f"{module}.py").write_text(textwrap.dedent(source))
    info = folder / f"{module}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}:{backend}\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, module, raising=False)


def install_toy(folder, monkeypatch, name="toy", change=("", "")):
    """The sample plug-in under a name, with one piece of its source replaced by another."""
    source = (ROOT / "samples" / "toy_backend" / "neurun_toy.py").read_text()
    assert change[0] in source
    source = source.replace(*change).replace('name = "toy"', f'name = "{name}"')
    install_plug_in(folder, monkeypatch, name, source, "ToyBackend")
