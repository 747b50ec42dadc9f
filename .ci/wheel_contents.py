"""Checks that a wheel is pure, holds every source file of the package, and asks for torch alone."""

import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

source, path = Path(__file__).parents[1] / "src", Path(sys.argv[1])
with zipfile.ZipFile(path) as wheel:
    names = set(wheel.namelist())
    metadata = message_from_bytes(wheel.read(next(name for name in names if name.endswith("/METADATA"))))

files = (file for file in (source / "anyattn").rglob("*") if file.is_file() and file.suffix != ".pyc")
package = {name for name in names if ".dist-info/" not in name}
difference = package ^ {file.relative_to(source).as_posix() for file in files}
assert not difference, f"in only one of the wheel and the source: {sorted(difference)}"
assert {".cu", ".cuh", ".typed"} <= {Path(name).suffix for name in package}
assert path.name == f"anyattn-{metadata['Version']}-py3-none-any.whl"
assert metadata.get_all("Requires-Dist") == ["torch>=2.0"]
assert metadata["License-Expression"] == "MIT" and any(name.endswith("/LICENSE") for name in names)
print(f"{path.name}: {len(package)} files, {path.stat().st_size >> 10} KiB")
