"""Compiles kernels with NVRTC and loads them. The machine code goes into a disk cache that processes may share."""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..._device import Device
from ..cache import private_folder
from ..driver import Kernel
from . import nvrtc
from .structs import Struct, assertions

_COMMON = Path(__file__).with_name("kernels")
_FLAGS = ("-std=c++17", "-default-device", "--ptxas-options=-v")
_DIGEST_BYTES = 32
_ALL_SHARED_MEMORY = 227 << 10


Macros = tuple[tuple[str, int], ...]


class Family(NamedTuple):
    """Kernels for one kind of card. Their folder's files stand beside the common ones."""

    folder: Path
    architecture: str  # to compile for
    generation: int  # whose instructions they use, as in sm80
    wgmma: bool = False


def common_family(card: Device) -> Family:
    """Of the kernels that belong to no backend."""
    return Family(_COMMON, nvrtc.target(card.capability), 80 if card.capability >= (8, 0) else 70)


class Build(NamedTuple):
    """The kernel `name`, from the file of that name."""

    family: Family
    name: str
    macros: Macros
    parameters: type[Struct]
    expression: str = ""  # the text of expression.cuh
    captured: str | None = None  # the member of the parameters that is the expression's `Captured`

    @property
    def flags(self) -> list[str]:
        macros = (("SM", self.family.generation), ("BY_WARPGROUP", self.family.wgmma), *self.macros)
        return [f"-arch={self.family.architecture}", *_FLAGS, *(f"-D{name}={int(x)}" for name, x in macros)]

    @property
    def files(self) -> dict[str, bytes]:
        files, main = _sources(self.family), f"{self.name}.cu"
        checked = files[main] + assertions(self.parameters, self.captured).encode()
        return {**files, main: checked, "expression.cuh": self.expression.encode()}


@cache
def loaded(build: Build, device: int, shared: int = _ALL_SHARED_MEMORY) -> Kernel:
    """`device` must be the current one."""
    return Kernel(machine_code(build), build.name, shared)


def machine_code(build: Build) -> bytes:
    """Reads it from the cache if an undamaged entry is there, and else compiles it. An unusable cache is no error."""
    key = hashlib.sha256(repr((nvrtc.version(), build.name, build.flags, build.files)).encode()).hexdigest()[:32]
    folder = private_folder("cuda")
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
    if private_folder("cuda") is not None:
        nvrtc.version()
        with ThreadPoolExecutor(len(builds)) as threads:
            for build in builds:
                threads.submit(machine_code, build)


def compile_kernel(build: Build) -> tuple[bytes, str]:
    """The machine code, and the compiler's report on registers and spills."""
    return nvrtc.compile_program(f"{build.name}.cu", build.files, build.flags)


@cache
def _sources(family: Family) -> dict[str, bytes]:
    return {
        path.name: path.read_bytes() for folder in (_COMMON, family.folder) for path in sorted(folder.glob("*.cu*"))
    }
