"""Runs the `triton` backend on CPU tensors in Triton's interpreter, in a process that has TRITON_INTERPRET=1."""

import contextlib
import dataclasses
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter

from anyattn._backends import triton as backend
from anyattn._backends.triton import config, launch
from anyattn._features.scales import FLOAT8

# Small tiles let short sequences reach every path.
TILES = config._Card(
    forward={256: (64, 32, 4, 1)},
    backward_q={128: (64, 32, 4, 1)},
    backward_kv={128: (32, 64, 4, 1)},
    split_forward={128: (64, 32, 4, 1)},
    decode={2048: (16, 32, 4, 1)},
    scores=(64, 256, 4, 1),
    products=(256, 32, 4, 1),
    split_scores=(64, 64, 4, 1),
    split_products=(256, 32, 4, 1),
    held_scores={512: (32, 32, 4, 1)},
    tma=True,
)


def install():
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def rounding_cast(self, source, kind):
        """The interpreter truncates to bfloat16."""
        if (source.dtype.scalar, kind.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, source, kind)
        bits = torch.tensor(source.data).bfloat16().view(torch.int16).numpy()
        return interpreter.TensorHandle(bits.view(numpy.uint16), tl.bfloat16)

    def widening_dot(self, a, b, *rest):
        """It multiplies the bits of bfloat16 as integers."""
        return dot(self, cast(self, a, tl.float32), cast(self, b, tl.float32), *rest)

    builder.cast_impl, builder.create_dot = rounding_cast, widening_dot
    backend.refusals = lambda problem, stage: backend.SUPPORT.refusals(problem)
    config._card = lambda problem: TILES
    launch.load = load


def load(kernel, device, facts, arguments):
    with mock.patch.object(tl, "constexpr", lambda value: value):
        spec = launch.Spec(*facts, nvidia=False, converts_e4m3=False)
    signature = launch._signature(kernel, arguments)

    def run(recorder, programs, values):
        assert launch._signature(kernel, values) == signature, "a compiled kernel would misread these arguments"
        interpret(kernel, programs, *as_declared(values), spec)

    return run


def as_declared(value):
    """The interpreter takes no signature, so it is given float8 as the bytes that a compiled kernel sees."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(as_declared, value))
    return value.view(torch.int8) if isinstance(value, torch.Tensor) and value.dtype in FLOAT8 else value


def interpret(kernel, programs, *arguments):
    patch_language, builder, seen = interpreter._patch_lang, interpreter.interpreter_builder, set()

    def patch_once(function):
        """The interpreter would patch the language again for each device function, which takes most of its time."""
        names = ("tl" in function.__globals__, "core" in function.__globals__)
        if names in seen:
            return None
        seen.add(names)
        scope = patch_language(function)
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's own fails with NumPy 2.4
        return scope

    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    in_place = {"_init_args_hst": lambda self, *given: given, "_restore_args_dev": lambda *_: None}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(builder, "options", options))
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang", patch_once))
        stack.enter_context(mock.patch.multiple(interpreter.GridExecutor, **in_place))
        stack.enter_context(numpy.errstate(all="ignore"))
        kernel[(programs,)](*arguments)
