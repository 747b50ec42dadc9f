"""NVRTC, found among the libraries that came with torch and called through ctypes."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch

from ..errors import Unavailable

_NAME = "nvrtc64_{}0_0.dll" if sys.platform == "win32" else "libnvrtc.so.{}"
_MAJORS = (13, 12)


def remedy() -> str:
    major = _majors()[0]
    return f"pip install 'nvidia-cuda-nvrtc{'-cu12' * (major == 12)}=={major}.*'"


def version() -> tuple[int, int]:
    """Raises `Unavailable` if there is none."""
    major, minor = c_int(), c_int()
    _library().nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def compile_program(main: str, files: Mapping[str, bytes], flags: Sequence[str]) -> tuple[bytes, str]:
    """The machine code of `files[main]`, which may include the others, and the compiler's report."""
    library, program = _library(), c_void_p()
    names, sources = _strings([name.encode() for name in files]), _strings(list(files.values()))
    library.nvrtcCreateProgram(byref(program), files[main], main.encode(), len(files), sources, names)
    try:
        status = library.nvrtcCompileProgram(program, len(flags), _strings([flag.encode() for flag in flags]))
        report = _result(program, "ProgramLog").decode(errors="replace").rstrip("\0\n")
        if status:
            raise Unavailable(f"NVRTC could not compile {main}: {report[:2000]}", remedy())
        return _result(program, "CUBIN"), report
    finally:
        library.nvrtcDestroyProgram(byref(program))


def _strings(values: Sequence[bytes]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(values))(*values)


def _result(program: c_void_p, name: str) -> bytes:
    size = c_size_t()
    _library()[f"nvrtcGet{name}Size"](program, byref(size))
    memory = ctypes.create_string_buffer(size.value)
    _library()[f"nvrtcGet{name}"](program, memory)
    return memory.raw


@cache
def _library() -> ctypes.CDLL:
    failure: OSError | None = None
    for path in _candidates():
        try:
            # NVRTC opens this part of itself by name alone, which works only if it is loaded already.
            for part in path.parent.glob("*nvrtc-builtins*") if path.is_absolute() else ():
                if ".alt." not in part.name and part.suffix != ".a":
                    ctypes.CDLL(str(part))
            return ctypes.CDLL(str(path))
        except OSError as error:
            failure = failure or error
    raise Unavailable(f"NVRTC 12 or later does not load ({failure})", remedy())


def _majors() -> list[int]:
    """torch's own first, since its driver is known to take that."""
    own = max(_MAJORS[-1], int((torch.version.cuda or str(_MAJORS[0])).split(".")[0]))
    return [own, *(major for major in _MAJORS if major != own)]


def _candidates() -> Iterator[Path]:
    wheels = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", None) or ()
    folders = [folder for root in wheels for folder in sorted(Path(root).glob("*/lib"))]
    folders += [Path(torch.__file__).with_name("lib"), Path(sys.prefix, "lib"), Path(sys.prefix, "Library", "bin")]
    for name in map(_NAME.format, _majors()):
        yield from (folder / name for folder in folders if (folder / name).exists())
        yield Path(name)  # wherever the system looks
