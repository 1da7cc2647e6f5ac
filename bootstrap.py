"""Set up a virtual environment in .venv, then run the sample or the tests in it. It needs only Python.

python bootstrap.py sample [MODEL] [--config FILE] [--input FILE] [--verbose]
python bootstrap.py test [pytest's arguments]
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST_PYTHON = (3, 11)

# For each task: the extras that it needs, what Python runs, and where.
TASKS = {
    "sample": ("", [str(ROOT / "samples" / "run_model.py")], None),
    "test": ("[test]", ["-m", "pytest"], ROOT),
}


def set_up(task: str, extras: str) -> None:
    """Install the checkout, unless this very pyproject.toml has been installed from here for this task."""
    stamp = VENV / f"installed-for-{task}"
    wanted = hashlib.sha256(os.fsencode(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing neurun-py{extras} into {VENV}; this happens once.", file=sys.stderr, flush=True)
    has_pip = PYTHON.exists() and not subprocess.run([PYTHON, "-m", "pip", "-V"], capture_output=True).returncode
    if not has_pip and subprocess.call([sys.executable, "-m", "venv", VENV]):
        sys.exit("Could not make a virtual environment. On Debian and Ubuntu, install python3-venv first.")
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", f".{extras}"]
    if subprocess.call(install, cwd=ROOT):
        sys.exit("pip could not install the project; its message is above.")
    # An editable install gets no bytecode from pip, and Python may have been told to write none.
    subprocess.call([PYTHON, "-m", "compileall", "-q", ROOT / "neurun_py"])
    stamp.write_text(wanted)


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in TASKS:
        print(__doc__, file=sys.stderr)
        return 0 if arguments in (["-h"], ["--help"]) else 2
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(
            f"neurun-py needs Python {OLDEST_PYTHON[0]}.{OLDEST_PYTHON[1]} or later, not {sys.version.split()[0]}."
        )
    extras, command, folder = TASKS[arguments[0]]
    set_up(arguments[0], extras)
    path = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")])
    return subprocess.call([PYTHON, *command, *arguments[1:]], cwd=folder, env={**os.environ, "PATH": path})


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
