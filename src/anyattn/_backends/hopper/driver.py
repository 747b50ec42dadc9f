"""The CUDA driver: loading kernels, describing tensors to the copy engine, and launching."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import torch

from ..base import Unavailable
from .compiler import INSTALL, Build, machine_code

ALL_SHARED_MEMORY = 227 * 1024
_STRUCT_PADDING = bytes(64)  # the driver reads a parameter up to its alignment


class Kernel:
    """A kernel on the current device. It takes one struct."""

    def __init__(self, build: Build) -> None:
        cuda = _driver()
        status, module = cuda.cuModuleLoadData(machine_code(build))
        if status:
            raise Unavailable(f"the driver does not load {build.name}.cu: {status.name}", "update the NVIDIA driver")
        self._function = _checked(cuda.cuModuleGetFunction(module, build.name.encode()))
        attribute = cuda.CUfunction_attribute
        self._threads = _checked(
            cuda.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, self._function)
        )
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(self._function, limit, ALL_SHARED_MEMORY))
        self._launch = cuda.cuLaunchKernel

    def launch(self, blocks: int, stream: int, *fields: bytes, shared: int = ALL_SHARED_MEMORY) -> None:
        """Blocks have the size of the kernel's launch bound."""
        pointer = ctypes.c_char_p(b"".join(fields) + _STRUCT_PADDING)
        address = ctypes.addressof(pointer)
        _checked(self._launch(self._function, blocks, 1, 1, self._threads, 1, 1, shared, stream, address, 0))


@cache
def kernel(build: Build, device: int) -> Kernel:
    return Kernel(build)


def current_stream(device: int) -> int:
    """Also binds the device to this thread, which torch leaves undone until it launches something itself."""
    cuda = _driver()
    if not int(cuda.cuCtxGetCurrent()[1] or 0):
        _checked(cuda.cuCtxSetCurrent(_checked(cuda.cuDevicePrimaryCtxRetain(device))))
    return int(torch._C._cuda_getCurrentRawStream(device))


def tensor_map(address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> bytes:
    """For 16-bit elements, with the 128-byte swizzle. `strides` are in bytes, from the second dimension on."""
    cuda = _driver()
    encoded = cuda.cuTensorMapEncodeTiled(
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(sizes),
        address,
        [cuda.cuuint64_t(size) for size in sizes],
        [cuda.cuuint64_t(stride) for stride in strides],
        [cuda.cuuint32_t(size) for size in box],
        [cuda.cuuint32_t(1)] * len(sizes),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(encoded).getPtr(), 128)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"anyattn: the CUDA driver reports {result[0].name}")
    return result[-1]


@cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver

        driver.cuCtxGetCurrent()
    except Exception as error:  # a missing library raises a type of cuda-bindings' own
        raise Unavailable(f"cuda-bindings does not load ({type(error).__name__}: {error})", INSTALL) from error
    return driver
