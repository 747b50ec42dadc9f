"""Sets up a .venv beside this file, if need be, and runs a task in it.

python3 dev.py test [pytest arguments]   the tests
python3 dev.py lint                      ruff and mypy
python3 dev.py COMMAND [arguments]       anyattn's demo, doctor, explain, bench or run
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
REQUIREMENTS = ROOT / "tests" / "requirements"


def python(*arguments: str | Path, folder: Path | None = None) -> None:
    subprocess.run([PYTHON, *arguments], cwd=folder, check=True)


def install(source: Path, *arguments: str | Path) -> None:
    """Runs pip, unless it has already succeeded for this text of `source`."""
    stamp = VENV / f"installed-{source.name}"
    if not stamp.exists() or stamp.read_bytes() != source.read_bytes():
        print(f"Installing {source.relative_to(ROOT)} into {VENV}", file=sys.stderr, flush=True)
        python("-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments)
        stamp.write_bytes(source.read_bytes())


def require(name: str, *flags: str | Path) -> None:
    install(REQUIREMENTS / name, *flags, "--requirement", REQUIREMENTS / name)


def set_up() -> None:
    if not PYTHON.with_name("pip.exe" if os.name == "nt" else "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    require("torch.txt")
    install(ROOT / "pyproject.toml", "--editable", ROOT)


def set_up_tests() -> None:
    require("tools.txt")
    if subprocess.run([PYTHON, "-m", "pip", "show", "--quiet", "triton"], capture_output=True).returncode:
        require("compilers.txt")
    require("clients.txt")
    require("bare-clients.txt", "--no-deps")
    require("originals.txt", "--no-deps", "--upgrade", "--target", VENV / "originals")
    require("old-compiler.txt", "--no-deps", "--upgrade", "--target", VENV / "old-compiler")


def main(task: str, *arguments: str) -> None:
    set_up()
    if task == "test":
        set_up_tests()
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        python("-m", "pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal", *arguments, folder=ROOT)
    elif task == "lint":
        set_up_tests()
        python("-m", "ruff", "check", folder=ROOT)
        python("-m", "mypy", folder=ROOT)
    else:
        python("-m", "anyattn", task, *arguments)


if __name__ == "__main__":
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        print(__doc__)
    else:
        try:
            main(*sys.argv[1:])
        except subprocess.CalledProcessError as failure:
            sys.exit(failure.returncode)
        except KeyboardInterrupt:
            sys.exit(130)
