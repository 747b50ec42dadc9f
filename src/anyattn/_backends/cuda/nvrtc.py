"""NVRTC, found among the libraries that came with torch and called through ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch

from ... import _settings
from .. import driver
from ..errors import Unavailable

_OLDEST = (11, 7)
_MAJORS = (13, 12, 11)
_EMBEDDED = {(7, 2), (8, 7), (8, 8), (10, 1), (11, 0)}  # Jetson and its kin share machine code with no other card
# Some of torch's wheels put a hash in the name. The library of every CUDA from 11.2 to 11.8 is numbered 11.2.
_FILE = re.compile(r"libnvrtc(?:-[0-9a-f]+)?\.so\.(\d+)[.\d]*|nvrtc64_(\d+)\d_0\.dll")


def remedy() -> str:
    return _install(_majors()[0])


def version() -> tuple[int, int]:
    """Raises `Unavailable` if there is none."""
    return _version_of(_library())


def location() -> Path:
    """The library's file, or only its name if the system's loader found it."""
    return Path(_library()._name)


def target(capability: tuple[int, int]) -> str:
    """The value of `-arch=` for a card: machine code that it runs if NVRTC can make any, and else PTX."""
    known = _architectures()
    older = [arch for arch in known if arch <= capability and arch not in _EMBEDDED]
    if capability in known:
        return "sm_{}{}".format(*capability)
    if not older:
        reason = "NVRTC {}.{} no longer compiles for sm{}{}".format(*version(), *capability)
        raise Unavailable(reason, f"use a torch built for CUDA 12, and {_install(12)}")
    major, minor = max(older)
    return f"{'sm' if major == capability[0] and capability not in _EMBEDDED else 'compute'}_{major}{minor}"


def compile_program(main: str, files: Mapping[str, bytes], flags: Sequence[str]) -> tuple[bytes, str]:
    """The machine code of `files[main]`, which may include the others, and the compiler's report.

    For an `-arch=compute_XY` it is PTX that ends with a NUL, which the driver loads just as it does machine code.
    """
    library, program = _library(), c_void_p()
    names, sources = _strings([name.encode() for name in files]), _strings(list(files.values()))
    library.nvrtcCreateProgram(byref(program), files[main], main.encode(), len(files), sources, names)
    try:
        status = library.nvrtcCompileProgram(program, len(flags), _strings([flag.encode() for flag in flags]))
        report = _result(program, "ProgramLog").decode(errors="replace").rstrip("\0\n")
        if status:
            raise Unavailable(f"NVRTC could not compile {main}: {report[:2000]}", remedy())
        return _result(program, "PTX" if any(flag.startswith("-arch=compute_") for flag in flags) else "CUBIN"), report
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


def _version_of(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = c_int(), c_int()
    library.nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def _architectures() -> list[tuple[int, int]]:
    count = c_int()
    _library().nvrtcGetNumSupportedArchs(byref(count))
    numbers = (c_int * count.value)()
    _library().nvrtcGetSupportedArchs(numbers)
    return [divmod(number, 10) for number in numbers]


def _install(major: int) -> str:
    return f"pip install 'nvidia-cuda-nvrtc{f'-cu{major}' * (major < 13)}=={major}.*'"


@cache
def _library() -> ctypes.CDLL:
    failures = []
    for path in _candidates():
        try:
            library = ctypes.CDLL(str(path))
            if _version_of(library) < _OLDEST:
                failures.append("{} is {}.{}".format(path, *_version_of(library)))
                continue
            # NVRTC opens this part of itself by name alone, which works only if it is loaded already.
            for part in path.parent.glob("*nvrtc-builtins*") if path.is_absolute() else ():
                if ".alt." not in part.name and part.suffix not in (".a", ".lib"):
                    ctypes.CDLL(str(part))
            return library
        except OSError as error:
            failures.append(str(error))
    chosen = _settings.nvrtc_folder()
    why = failures[0] if failures else f"ANYATTN_NVRTC_DIR is {chosen}, which holds none"
    fix = remedy() if chosen is None else "correct or unset ANYATTN_NVRTC_DIR"
    raise Unavailable("NVRTC {}.{} or later does not load ({})".format(*_OLDEST, why), fix)


def _majors() -> list[int]:
    """torch's own first, since its driver is known to take that. But 12 does more than 11, if the driver takes it."""
    first = int((torch.version.cuda or str(_MAJORS[0])).split(".")[0])
    if first < 12:
        with contextlib.suppress(OSError):
            first = min(12, driver.newest_cuda())
    return [first, *(major for major in _MAJORS if major != first)]


def _candidates() -> Iterator[Path]:
    """Files, best first. A bare name is for the system's loader to find."""
    chosen = _settings.nvrtc_folder()
    files = [file for folder in ([chosen] if chosen else _folders()) for file in sorted(folder.glob("*nvrtc*"))]
    for major in _majors():
        yield from (file for file in files if (name := _FILE.fullmatch(file.name)) and int(name[1] or name[2]) == major)
        if chosen is None and sys.platform == "win32":
            yield Path(f"nvrtc64_{major}{2 if major == 11 else 0}_0.dll")
        elif chosen is None:
            yield Path(f"libnvrtc.so.{11.2 if major == 11 else major}")


def _folders() -> Iterator[Path]:
    """Those of NVIDIA's wheels, of torch's, and of conda's packages."""
    for root in getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", None) or ():
        yield from _inside(root, "*/lib", "*/bin", "*/bin/x86_64")
    yield Path(torch.__file__).with_name("lib")
    for prefix in dict.fromkeys((sys.prefix, sys.base_prefix)):
        yield from _inside(prefix, "lib", "targets/*/lib", "bin", "Library/bin", "Library/bin/x64")


def _inside(root: str, *patterns: str) -> list[Path]:
    return [folder for pattern in patterns for folder in sorted(Path(root).absolute().glob(pattern))]
