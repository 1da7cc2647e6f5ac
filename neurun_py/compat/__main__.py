"""`python -m neurun_py.compat`: run a program as Python would, after `install()`."""

import argparse
import builtins
import importlib.util
import io
import os
import pkgutil
import runpy
import sys
from types import ModuleType

from neurun_py.compat.installation import install
from neurun_py.errors import NeurunError


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m neurun_py.compat",
        usage="%(prog)s [--config FILE] [--fallback] (PROGRAM | -m MODULE) [ARGUMENT ...]",
        description="Run an unchanged program, with neurun-py in place of ONNX Runtime and of LiteRT's Interpreter.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="the config for every model that the program loads")
    parser.add_argument(
        "--fallback", action="store_true", help="run a model that neurun-py refuses on the real runtime, with a warning"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="PROGRAM", help="a file or a command on PATH, and its arguments"
    )
    arguments = parser.parse_args()
    if not arguments.words:
        parser.error("name a program, or a module after -m")
    target = arguments.words[0]
    try:
        install(arguments.config, arguments.fallback)
    except NeurunError as error:
        parser.exit(2, f"error: {error}\n")
    sys.argv[:] = arguments.words
    if arguments.is_module and not _is_importable(target):
        parser.exit(2, f"error: there is no module {target}\n")
    if not arguments.is_module and not (os.path.isfile(target) or os.path.isfile(os.path.join(target, "__main__.py"))):
        commands = _commands(target)
        if script := next(filter(_is_python, commands), None):
            target = sys.argv[0] = script
        elif commands:
            parser.exit(2, f"error: {commands[0]} is not a Python program, so the launcher cannot reach it\n")
        elif not os.path.exists(target):
            parser.exit(2, f"error: {target}: there is no such file, and no such command on PATH\n")
    # runpy's public functions would put the earlier `__main__` back before threads and exit handlers end.
    program = sys.modules["__main__"] = ModuleType("__main__")
    vars(program)["__builtins__"] = builtins
    if arguments.is_module:
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    else:
        _run_path(os.path.abspath(target), program)


def _run_path(path: str, program: ModuleType) -> None:
    is_script = pkgutil.get_importer(path) is None  # else a folder or a zip, with a `__main__.py`
    if not sys.flags.safe_path:
        del sys.path[0]
    if not is_script:
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    with open(path, "rb") as file:
        content = file.read()
    code = pkgutil.read_code(io.BytesIO(content)) or compile(content, path, "exec", dont_inherit=True)
    program.__file__ = path
    exec(code, vars(program))


def _commands(name: str) -> list[str]:
    """All of that name on PATH, and then beside this Python: a shell script of pyenv's may stand in front of one."""
    import shutil
    import sysconfig

    folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
    return list(filter(None, (shutil.which(name, path=folder) for folder in folders)))


def _is_python(command: str) -> bool:
    """pip starts a script through the shell where the path of its Python is long, and on Windows appends a zip."""
    try:
        with open(command, "rb") as file:
            first, second = file.readline(1024), file.readline(1024)
    except OSError:
        return False
    is_script = first.startswith(b"#!") and (b"python" in first or second.startswith(b"'''exec'"))
    return is_script or pkgutil.get_importer(command) is not None


def _is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError as error:
        if error.name and not f"{module}.".startswith(f"{error.name}."):
            raise  # from the code of a package above it
        return False


if __name__ == "__main__":
    main()
