"""Runs the CUDA backends on CPU tensors: their own host code, and their own CUDA source, compiled by g++.

Only inline PTX is replaced, by the functions of cuda.h. That checks indexing, masks, barriers and the protocol between
warps. It says nothing of speed, of the hardware's approximations, or of races that need true concurrency.
"""

import contextlib
import ctypes
import functools
import hashlib
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from anyattn import _settings
from anyattn._backends import driver, hopper, mma, tape
from anyattn._backends.cuda import append, cells, key_gradients, lists, nvrtc, prepare, shares
from anyattn._backends.hopper import forward_pass, fused_pass, rounding, selected_pass, slab_pass

from ..cards import standing_in_for

HERE = Path(__file__).parent
RUNS = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64") and shutil.which("g++") is not None
_MMA = mma.forward_pass, mma.short_pass, mma.backward_pass, mma.slab_pass

# The first pattern that an asm statement's text matches names its function.
_INSTRUCTIONS = {
    r"^$|setmaxnreg|prefetch|nanosleep|wgmma.fence|^fence[^;]*;$|bulk.(commit|wait)_group": "nothing",
    **{"ex2": "exp2", "tanh": "tanh", "rcp": "reciprocal", "sqrt": "sqrt", "min.NaN": "at_most_zero"},
    **{"^cvt.f32.f16": "widen", "cvt.rn.f16": "pack<true>", "cvt.rn.bf16": "pack<false>", "cvt.f32.f16": "unpack"},
    **{r"^sub\.|fma.rn.bf16": "subtract", "elect": "elect", "async.cg": "copy_run", "async.wait_all": "await_runs"},
    **{"m16n8k16.*bf16": "multiply_16<false>", "m16n8k16": "multiply_16<true>", "m16n8k8": "multiply_8"},
    **{
        f"m8n8k4.{a}.{b}": f"multiply_4<{int(a == 'col')}, {int(b == 'row')}>"
        for a in ("row", "col")
        for b in ("row", "col")
    },
    **{"x2.trans": "load_two<true>", "m8n8.x2": "load_two<false>", r"ldmatrix.*trans": "load_transposed"},
    **{"mul.rn.f16x2": "multiply_halves", "satfinite": "four_floats", "noinc": "arrive_after_runs"},
    **{
        "^red": "add",
        "red.release": "count",
        "st.global": "store",
        "ld.acquire": "load_acquire",
        "mapa": "map_address",
    },
    **{
        "sync %0, 128": "warpgroup_sync",
        "bar.sync": "named_sync",
        "barrier.sync": "named_sync",
        "bar.arrive": "named_arrive",
        "barrier.cluster": "cluster_sync",
    },
    **{"multicast": "copy_box_to_both", "tensor.5d": "copy_folded_box", "bulk.tensor": "copy_box"},
    **{"cluster.shared::cta": "copy_to_block"},
    **{"cluster.global": "copy_bytes", "async.ca": "copy_word", "reduce.async": "send_sum", "bulk.global": "send"},
    **{"mbarrier.init": "init", "expect_tx": "expect", "mbarrier.arrive": "arrive", "try_wait": "try_wait"},
    **{"ldmatrix": "load_matrices", "stmatrix": "store_matrices", "movmatrix": "transpose"},
    **{"wgmma.commit": "commit_products", "wgmma.wait": "await_products"},
}
_BALANCED = functools.reduce(lambda inner, _: rf"(?:[^()]|\({inner}\))*", range(8), "[^()]*")
_ASM = re.compile(rf'asm(?: volatile)?\(((?:"[^"]*"\s*)+)({_BALANCED})\)')
_FLAGS = "-std=c++17 -O1 -w -fPIC -shared -fvisibility=hidden -fpermissive -U_FORTIFY_SOURCE"
_FLAGS += " -fno-strict-aliasing -fwrapv -ffp-contract=off"
_ENTRY = """
extern "C" __attribute__((visibility("default"))) const char* launch(unsigned blocks, const void* given) {{
  static const void* parameters;
  parameters = given;
  return machine::run(blocks, {threads}, {cluster}, [] {{ {name}(*(const {struct}*)parameters); }});
}}
"""


@contextlib.contextmanager
def emulated(card="h100"):
    """The CUDA backends then take CPU tensors, and plan as for that card, with four multiprocessors."""
    start = tape.Recorder.__init__

    def record(recorder, *arguments):
        start(recorder, *arguments)
        recorder.operands = tape._distinct(recorder.operands)

    changes = [
        (nvrtc, "version", lambda: (13, 0)),
        (nvrtc, "target", lambda capability: "sm_90"),
        (tape.Recorder, "__init__", record),
        *((module, "compile_together", lambda builds: None) for module in (forward_pass, *_MMA[:2])),
        *((module, "loaded", _loaded) for module in (*_MMA, append, key_gradients, lists, rounding, selected_pass)),
        *((module, "loaded", _loaded) for module in (cells, forward_pass, fused_pass, prepare, shares, slab_pass)),
        (driver, "_function", lambda name, *_: _DRIVER[name]),
        (driver, "_bind_context", lambda: None),
        (driver, "_version", lambda: 99000),
        *((module, "current_stream", lambda: 0) for module in (driver, hopper.structs)),
        (hopper.structs, "tensor_map", driver.tensor_map.__wrapped__),
        (hopper.structs, "_tickets", {(None, 0): driver.Address(None, ctypes.addressof(tickets := ctypes.c_uint()))}),
    ]
    with contextlib.ExitStack() as stack, standing_in_for(card):
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield
    assert tickets.value == 0


def _encode(at, element, rank, address, sizes, strides, box, *_):
    heads = (sizes[1], strides[0], box[1]) if rank == 5 else (1, 0, 1)
    tokens = sizes[rank - 3], *strides[rank - 4 : rank - 1], box[rank - 3]
    ctypes.memmove(at.value, struct.pack("10Q", address.value, sizes[0], *heads, *tokens), 80)


def _replace_address(at, address):
    ctypes.c_uint64.from_address(at).value = address


def _launch(function, blocks, *rest):
    if fault := function(blocks, ctypes.c_void_p(*struct.unpack("Q", rest[-2]))):
        raise AssertionError(f"the emulated kernel failed: {fault.decode()}")


_DRIVER = {
    "cuTensorMapEncodeTiled": _encode,
    "cuTensorMapReplaceAddress": _replace_address,
    "cuLaunchKernel": _launch,
}


@functools.cache
def _loaded(build, device, shared=0):
    files = {**build.files, "wgmma.cuh": b'#include "ptx.cuh"'}
    own = [path.read_bytes() for path in sorted(HERE.glob("*.*"))]
    key = hashlib.sha256(repr((files, build.name, build.macros, own)).encode()).hexdigest()[:32]
    library = _settings.cache_folder() / "emulated" / f"{build.name}-{key}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            _compile(build, files, Path(folder)).replace(library)
    launch = ctypes.CDLL(str(library)).launch
    launch.restype = ctypes.c_char_p
    return SimpleNamespace(function=launch, threads=0, shared=0, starts=(0,))


def _compile(build, files, folder):
    for name, text in files.items():
        (folder / name).write_bytes(re.sub(rb"#define OFFSET_OF.*", b"", text))
    macros = [flag for flag in build.flags if flag.startswith("-D")]
    source = _run(
        "g++", "-E", "-P", "-x", "c++", "-DOFFSET_OF=__builtin_offsetof", *macros, folder / f"{build.name}.cu"
    )
    source = re.sub(r"extern __shared__ .* (\w+)\[\]", r"char* \1 = blockIdx.shared", _ASM.sub(_called, source))
    threads = re.search(r"__launch_bounds__\(([^,)]*)", source)[1]
    cluster = (re.findall(r"__cluster_dims__\((\d+)", source) or [1])[0]
    entry = _ENTRY.format(threads=threads, cluster=cluster, name=build.name, struct=build.parameters.__name__)
    (folder / "kernel.cpp").write_text(f'#include "cuda.h"\n{source}{entry}')
    _run("g++", *_FLAGS.split(), *macros, "-I", HERE, folder / "kernel.cpp", "-o", folder / "kernel.so")
    return folder / "kernel.so"


def _called(statement):
    text = "".join(re.findall(r'"([^"]*)"', statement[1]))
    function = next(name for pattern, name in _INSTRUCTIONS.items() if re.search(pattern, text))
    operands = re.findall(rf'"[+=]?\w"\(({_BALANCED})\)', statement[2])
    return f"ptx::{function}({', '.join(operands)})"


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
