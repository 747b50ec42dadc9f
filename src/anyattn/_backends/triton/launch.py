"""Compiles and launches kernels. Signatures are built here, because `triton.jit` would specialise on integer values."""

from __future__ import annotations

import ast
import re
import tempfile
import threading
from collections.abc import Hashable
from functools import cache
from typing import Any, Callable

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._device import Device, describe
from ..._features.scales import FLOAT8
from .. import driver
from ..base import dtype_name
from ..cache import private_folder
from ..errors import Unavailable
from ..tape import Recorder
from . import packing
from .records import Dims

Run = Callable[[Recorder, int, tuple[Any, ...]], None]  # with the number of programs, and the arguments

_loaded: dict[Hashable, Run] = {}
_compiling = threading.Lock()  # Triton's settings are global
_AS_BYTES: dict[Any, str] = {torch.bool: "*u8", **dict.fromkeys(FLOAT8, "*i8")}
_FOR_LAUNCHERS = "a C compiler, Python's headers and "
_UNKNOWN_CARD = re.compile(r"is not defined for option 'gpu-name'|[Uu]nsupported \.?target")  # as ptxas says it


class Spec:
    """A kernel's compile-time argument: the fields and properties of some records, as attributes."""

    def __init__(self, *records: Any, **facts: Any) -> None:
        for record in records:
            derived = [name for name, member in vars(type(record)).items() if isinstance(member, property)]
            facts.update({name: getattr(record, name) for name in (*record._fields, *derived)})
        self._text = "_".join(f"{name}{value}" for name, value in facts.items())
        for name, value in facts.items():
            value = Spec(value) if isinstance(value, Dims) else value
            value = getattr(tl, dtype_name(value)) if isinstance(value, torch.dtype) else value
            setattr(self, name, tl.constexpr(value))

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


def launch(kernel: Any, recorder: Recorder, programs: int, facts: tuple[Any, ...], *arguments: Any) -> None:
    """Runs `kernel(*arguments, spec)`, and compiles it first if need be.

    `facts` are the records from which `spec` is made. The first has the warps and stages.
    """
    device = recorder.device
    key = (id(kernel), device, facts, _types(arguments))
    run = _loaded.get(key)
    if run is None:
        run = _loaded[key] = load(kernel, device, facts, arguments)
    run(recorder, programs, arguments)


def _types(value: Any) -> object:
    """What tells one signature from another. It takes a fraction of the time of `_signature`."""
    if isinstance(value, int):
        return int
    if isinstance(value, tuple):
        return type(value), *map(_types, value)
    if isinstance(value, TensorDescriptor):
        return value.base.dtype, *value.block_shape
    return getattr(value, "dtype", type(value))


def load(kernel: Any, device: torch.device, facts: tuple[Any, ...], arguments: tuple[Any, ...]) -> Run:
    card = describe(device)
    try:
        with _compiling, triton.knobs.cache.scope():
            triton.knobs.cache.dir = str(private_folder("triton") or _temporary_folder().name)
            compiled = build(kernel, facts, arguments, target_of(card), card.shared_memory)
            return _by_driver(compiled) if _packs(card) else _by_launcher(compiled, card)
    except Exception as error:
        reason = f"Triton {triton.__version__} could not build {kernel.__name__}: {_cause(error)}"
        raise Unavailable(reason, _remedy(error, card)) from error


def _packs(card: Device) -> bool:
    return packing.knows(card, triton.__version__)


def _remedy(error: Exception, card: Device) -> str:
    if _UNKNOWN_CARD.search(str(error)):
        return (
            f"this Triton does not know {card}: use a newer torch, which brings a newer Triton, or point "
            "TRITON_PTXAS_PATH at the ptxas of a CUDA toolkit that knows the card"
        )
    return (
        f"install {'' if _packs(card) else _FOR_LAUNCHERS}the Triton version that your torch requires, "
        "and point ANYATTN_CACHE_DIR at an empty folder on a disk with room for the cache"
    )


def target_of(card: Device) -> Any:
    if card.kind == "cuda":
        return GPUTarget("cuda", 10 * card.capability[0] + card.capability[1], 32)
    return triton.runtime.driver.active.get_current_target()


def _by_driver(compiled: Any) -> Run:
    packed, metadata = packing.Packing(compiled), compiled.metadata
    kernel = driver.Kernel(compiled.kernel, metadata.name, metadata.shared, 32 * metadata.num_warps, packed.starts)
    if (sizes := kernel.parameter_sizes()) is not None:
        packed.check(sizes)
    return lambda recorder, programs, values: recorder.launch(kernel, programs, *packed.fields(values))


def _by_launcher(compiled: Any, card: Device) -> Run:
    """Through Triton's public interface. The recorder sees no launch, so the pass gets no tape."""
    compiled[1, 1, 1]  # builds the launcher and loads the kernel, either of which may fail

    def run(recorder: Recorder, programs: int, values: tuple[Any, ...]) -> None:
        if card.kind == "cuda":
            driver._bind_context()  # Triton describes tensors to TMA before it gives a new thread a context
        compiled[programs, 1, 1](*values, None)  # `spec` is compiled in

    return run


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="anyattn-")


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[-1]


def build(kernel: Any, facts: tuple[Any, ...], arguments: tuple[Any, ...], target: Any, shared_memory: int) -> Any:
    """Compile for a target, which need not be present, with as many of the pipeline's stages as fit."""
    settle_hash(kernel)
    signature, constants, attributes = _signature(kernel, arguments)
    signature["spec"] = "constexpr"
    nvidia = target.backend == "cuda"
    constants[(len(arguments),)] = Spec(*facts, nvidia=nvidia, converts_e4m3=nvidia and target.arch >= 89)
    source, tiles = ASTSource(kernel, signature, constants, attributes), facts[0]
    options = {"num_warps": tiles.warps, "sanitize_overflow": False, "enable_fp_fusion": True}
    for stages in range(tiles.stages, 0, -1):
        compiled = triton.compile(source, target, {**options, "num_stages": stages})
        if compiled.metadata.shared <= shared_memory:
            return compiled
    raise RuntimeError(f"it needs {compiled.metadata.shared} bytes of shared memory, and the card has {shared_memory}")


def settle_hash(function: Any) -> str:
    """Hashes a function's callees, and then the function.

    Triton's hash depends on which callees were hashed earlier. Without a fixed order, a process that uses the kernels
    in another order would miss the disk cache.
    """
    if function.hash is None:
        for node in ast.walk(function.parse()):
            callee = _named(node, function.__globals__)
            if isinstance(callee, triton.JITFunction) and callee is not function:
                settle_hash(callee)
    return str(function.cache_key)


def _named(node: ast.AST, names: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_named(node.value, names), node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def _signature(kernel: Any, arguments: tuple[Any, ...]) -> tuple[dict[str, Any], dict[Any, Any], dict[Any, Any]]:
    constants: dict[Any, Any] = {}
    attributes: dict[Any, Any] = {}

    def kind(value: Any, note: Any, path: tuple[int, ...]) -> Any:
        note = getattr(note, "__forward_arg__", note)
        if value is None:
            constants[path] = None
            return "constexpr"
        if isinstance(value, tuple):
            notes = list(getattr(type(value), "__annotations__", {}).values()) or [note] * len(value)
            kinds = [kind(member, notes[n], (*path, n)) for n, member in enumerate(value)]
            return type(value)(*kinds) if hasattr(value, "_fields") else tuple(kinds)
        if note in ("Aligned", "Stride", "Count"):
            attributes[path] = [["tt.divisibility", 16 if note == "Aligned" else 8]]
        if isinstance(value, TensorDescriptor):
            return mangle_type(TensorDescriptor(value.base, value.shape, value.strides, value.block_shape))
        if isinstance(value, int):
            return "i64" if note in ("Long", "Stride") else "i32"
        return _AS_BYTES.get(getattr(value, "dtype", None)) or mangle_type(value)

    return {kernel.arg_names[n]: kind(value, None, (n,)) for n, value in enumerate(arguments)}, constants, attributes
