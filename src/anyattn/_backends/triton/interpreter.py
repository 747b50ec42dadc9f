"""Running kernels on CPU tensors in Triton's interpreter, as tests do with TRITON_INTERPRET=1."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any
from unittest import mock

import numpy
import triton.language as tl
from triton.runtime import interpreter


def interpret(kernel: Any, programs: int, *arguments: Any) -> None:
    patch_language, builder, seen = interpreter._patch_lang, interpreter.interpreter_builder, set()

    def patch_once(function: Any) -> Any:
        """The interpreter would patch the language again for each device function, which takes most of its time."""
        names = ("tl" in function.__globals__, "core" in function.__globals__)
        if names in seen:
            return None
        seen.add(names)
        scope = patch_language(function)
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's own fails with NumPy 2.4
        return scope

    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    in_place: dict[str, Any] = {"_init_args_hst": lambda self, *given: given, "_restore_args_dev": lambda *_: None}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(builder, "options", options))
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang", patch_once))
        stack.enter_context(mock.patch.multiple(interpreter.GridExecutor, **in_place))
        stack.enter_context(numpy.errstate(all="ignore"))
        kernel[(programs,)](*arguments)
