"""NVIDIA's driver: loading kernels, describing tensors to TMA, and launches that can be repeated."""

from __future__ import annotations

import ctypes
import sys
from array import array
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache, partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .errors import Unavailable

MAP_BYTES = 128
SWIZZLE_128 = 3

_ALIGNMENT = 64  # of a tensor map, and so of a struct that holds one
_MOST_THREADS, _MOST_SHARED = 0, 8  # attributes of a function
_PREFER_SHARED, _USUAL_SHARED = 1, 48 << 10
_UNSIGNED = {1: 0, 2: 1, 4: 2}  # a map's element types by size. Copies need no other
_L2_PROMOTION_128 = 2
_RELAXED_CAPTURE = 2
_UPDATE = "update the NVIDIA driver"


class Address(NamedTuple):
    """So many bytes into a tensor. With no tensor, an address in memory that is never freed."""

    tensor: Tensor | None
    offset: int = 0


class Measure(int):
    """A length or a stride that a tape takes from each call. `number` says which."""

    number: int


class Mapped(NamedTuple):
    """The tensor that a TMA tensor map describes."""

    tensor: Tensor


class Field(NamedTuple):
    """A part of a kernel's parameters. It names what a tape must put there anew, each with its place in `data`."""

    data: bytes
    variables: Sequence[tuple[int, Address | Measure | Mapped]] = ()


class Kernel:
    """A kernel on the current device. Without `threads`, blocks have the size of its launch bound."""

    def __init__(self, code: bytes, name: str, shared: int, threads: int = 0, starts: Sequence[int] = (0,)) -> None:
        """`starts` are where its parameters lie in the fields of a launch."""
        module, self.function, bound = c_void_p(), c_void_p(), c_int()
        _bind_context()
        try:
            _function("cuModuleLoadData")(byref(module), code)
        except RuntimeError as error:
            raise Unavailable(f"the kernel {name} does not load: {error}", _UPDATE) from error
        _function("cuModuleGetFunction")(byref(self.function), module, name.encode())
        _function("cuFuncGetAttribute")(byref(bound), _MOST_THREADS, self.function)
        if shared > _USUAL_SHARED:
            _function("cuFuncSetAttribute")(self.function, _MOST_SHARED, shared)
            _function("cuFuncSetCacheConfig")(self.function, _PREFER_SHARED)
        self.shared, self.threads, self.starts = shared, threads or bound.value, starts

    def parameter_sizes(self) -> list[int] | None:
        """None before CUDA 12.4, which cannot tell."""
        ask, offset, size, found = getattr(_library(), "cuFuncGetParamInfo", None), c_size_t(), c_size_t(), list[int]()
        while ask and not ask(self.function, c_size_t(len(found)), byref(offset), byref(size)):
            found.append(size.value)
        return found or None


class Launch:
    """A kernel with its grid and parameters, on the current stream. `start()` runs it, any number of times."""

    def __init__(self, kernel: Kernel, blocks: int, fields: Sequence[Field]) -> None:
        data = b"".join([field.data for field in fields])
        data += bytes(-len(data) % _ALIGNMENT)  # the driver reads a parameter up to its alignment
        self._memory = array("B", bytes(_ALIGNMENT + len(data)))
        own = self._memory.buffer_info()[0]
        self._base = base = own + -own % _ALIGNMENT
        self._data = memoryview(self._memory)[base - own : base - own + len(data)]
        self._data[:] = data
        config = blocks, 1, 1, kernel.threads, 1, 1, kernel.shared, c_void_p(current_stream())
        starts = array("Q", [base + start for start in kernel.starts]).tobytes()
        _bind_context()
        self.start = partial(_function("cuLaunchKernel"), kernel.function, *config, starts, None)

    def variables(self, fields: Sequence[Field]) -> Iterator[tuple[Address | Measure, Callable[[int], Any]]]:
        """Those of the fields that it was made from, each with a function that puts another value in its place."""
        words, at = self._data.cast("Q"), 0
        for data, variables in fields:
            for place, variable in variables:
                if isinstance(variable, Mapped):
                    replace = _function("cuTensorMapReplaceAddress", c_void_p, c_void_p)
                    yield Address(variable.tensor), partial(replace, self._base + at + place)
                else:
                    yield variable, partial(words.__setitem__, (at + place) // 8)
            at += len(data)


@lru_cache(maxsize=4096)
def tensor_map(
    address: int, element: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], swizzle: int
) -> bytes:
    """Dimensions go from the innermost out. `element` and `strides`, which start at the second, are in bytes."""
    memory, rank = ctypes.create_string_buffer(_ALIGNMENT + MAP_BYTES), len(sizes)
    start = ctypes.addressof(memory) + -ctypes.addressof(memory) % _ALIGNMENT
    wide, narrow = c_uint64 * rank, c_uint32 * rank
    _bind_context()
    _function("cuTensorMapEncodeTiled")(
        *(c_void_p(start), _UNSIGNED[element], rank, c_void_p(address)),
        *(wide(*sizes), wide(*strides), narrow(*box), narrow(*[1] * rank)),
        *(0, swizzle, _L2_PROMOTION_128, 0),  # no interleave, and zeros out of bounds
    )
    extent = sum((size - 1) * stride for size, stride in zip(sizes, (element, *strides))) + 1
    if extent < 128 << 10 and _version() <= 13010:
        # These drivers can set a bit that is only for larger tensors. Triton 3.7 and CUTLASS clear it too.
        c_uint64.from_address(start + 8).value &= ~(1 << 21)
    return ctypes.string_at(start, MAP_BYTES)


def lasting_zero() -> Address:
    """32 bits, cleared on the current stream. torch's allocator might take them from a pool that a CUDA graph owns."""
    address = c_uint64()
    _bind_context()
    _function("cuMemAlloc_v2")(byref(address), c_size_t(4))
    _function("cuMemsetD32Async")(address, 0, c_size_t(1), c_void_p(current_stream()))
    return Address(None, address.value)


def current_stream() -> int:
    return int(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


def newest_cuda() -> int:
    """The newest major version that the driver takes. Raises `OSError` if there is no driver."""
    return _version() // 1000


def ignore_captures() -> None:
    """Lets this thread allocate and wait, on a stream of its own, while another thread captures a CUDA graph."""
    _bind_context()
    _function("cuThreadExchangeStreamCaptureMode")(byref(c_int(_RELAXED_CAPTURE)))


def _bind_context() -> None:
    """torch gives a thread a context only when it launches something there itself."""
    context = c_void_p()
    _function("cuCtxGetCurrent")(byref(context))
    if not context:
        _function("cuDevicePrimaryCtxRetain")(byref(context), torch.cuda.current_device())
        _function("cuCtxSetCurrent")(context)


@cache
def _version() -> int:
    number = c_int()
    _function("cuDriverGetVersion")(byref(number))
    return number.value


@cache
def _function(name: str, *types: Any) -> Any:
    """It raises where the driver returns an error."""
    try:
        function: Any = _library()[name]
    except AttributeError:
        raise Unavailable(f"the driver has no {name}", _UPDATE) from None
    function.errcheck, function.argtypes = _check, types or None
    return function


def _check(status: int, *_: Any) -> None:
    if status:
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"anyattn: the CUDA driver reports {(name.value or b'%d' % status).decode()}")


@cache
def _library() -> ctypes.CDLL:
    """torch has loaded it already."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
