"""Compiles kernels with NVRTC and loads them. The machine code goes into a disk cache that processes may share."""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..cache import private_folder
from ..driver import Kernel
from ..errors import Unavailable

INSTALL = "pip install cuda-bindings, in the major version of torch's CUDA (12 or later)"
_SOURCES = Path(__file__).with_name("kernels")
_FLAGS = ("-arch=sm_90a", "-std=c++17", "-default-device", "--ptxas-options=-v")
_DIGEST_BYTES = 32
_ALL_SHARED_MEMORY = 227 << 10


class Build(NamedTuple):
    """The kernel `name`, from the file of that name, with these macros."""

    name: str
    macros: tuple[tuple[str, int], ...]

    @property
    def flags(self) -> list[str]:
        return [*_FLAGS, *(f"-D{name}={int(value)}" for name, value in self.macros)]


@cache
def loaded(build: Build, device: int, shared: int = _ALL_SHARED_MEMORY) -> Kernel:
    """`device` must be the current one."""
    return Kernel(machine_code(build), build.name, shared)


def machine_code(build: Build) -> bytes:
    """Reads it from the cache if an undamaged entry is there, and else compiles it. An unusable cache is no error."""
    key = hashlib.sha256(repr((_toolchain(), build.name, build.flags)).encode()).hexdigest()[:32]
    folder = private_folder("hopper")
    if folder is None:
        return compile_kernel(build)[0]
    entry = folder / f"{build.name}-{key}"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = compile_kernel(build)[0]
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as staging:
        draft = Path(staging, entry.name)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(entry)
    return code


@cache
def compile_together(builds: tuple[Build, ...]) -> None:
    """Fills the disk cache from several threads. A failure shows later, when its kernel is needed."""
    if private_folder("hopper") is not None:
        _toolchain()
        with ThreadPoolExecutor(len(builds)) as threads:
            for build in builds:
                threads.submit(machine_code, build)


def compile_kernel(build: Build) -> tuple[bytes, str]:
    """The machine code, and the compiler's report on registers and spills."""
    nvrtc, files = _nvrtc(), _files()
    main = f"{build.name}.cu".encode()
    _, program = nvrtc.nvrtcCreateProgram(files[main], main, len(files), list(files.values()), list(files))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(build.flags), [flag.encode() for flag in build.flags])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.decode(errors="replace").rstrip("\0\n")
        if status:
            raise Unavailable(f"NVRTC could not compile {build.name}.cu: {report[:2000]}", INSTALL)
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return bytes(code), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _files() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(_SOURCES.glob("*.cu*"))}


@cache
def _toolchain() -> str:
    return hashlib.sha256(repr((_nvrtc().nvrtcVersion()[1:], _files())).encode()).hexdigest()


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        version = nvrtc.nvrtcVersion()[1:]
    except Exception as error:  # a missing library raises a type of cuda-bindings' own
        raise Unavailable(f"NVRTC does not load ({type(error).__name__}: {error})", INSTALL) from error
    if version < (12, 0):
        raise Unavailable(f"needs NVRTC 12.0 or later, not {version[0]}.{version[1]}", INSTALL)
    return nvrtc
