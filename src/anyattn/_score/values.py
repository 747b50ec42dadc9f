"""`Value`, a node of an expression. It stands for one number for each score, and takes torch's elementwise operations.

| Operations | Meaning |
|---|---|
| those in `VARIABLES`, `score`, `bias` | Given by the backend |
| `number` | `held`, which is a parameter of a kernel and never part of its code |
| `read` | An element of the tensor `held`, with an index for each dimension. `read_sorted`: its rows never decrease |
| `learned` | An element of `Call.captured` |
| `bounded` | An index and a size: a negative index counts from the end, and one that is out of range is the last |
| `call` | The result of `held`, a function that could not be traced |
| `cast`, `where`, and the rest in `OPERATIONS` | As in torch |

Integers have 64 bits. Reals have the precision of the softmax. torch.compile must be able to follow all code here.
"""

from __future__ import annotations

import functools
import math
import numbers
from typing import TYPE_CHECKING, Any, Callable

import torch
from torch import Tensor

BOOL, INTEGER, REAL = "b", "i", "r"

# A score lies at [batch, head, row, column] of the stored tokens. Its sequence starts at row `q_start` and column
# `kv_start`, and has `diagonal` more keys than queries.
VARIABLES = ("batch", "head", "row", "column", "sequence", "q_start", "kv_start", "diagonal")
COMPARISONS = ("lt", "le", "eq", "ne")
MATHS = ("exp", "exp2", "log", "log2", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos", "floor")
OPERATIONS = (
    *("add", "sub", "mul", "div", "pow", "floor_divide", "remainder", "neg", "abs", "minimum", "maximum"),
    *("and", "or", "xor", "not", *COMPARISONS, *MATHS),
)
_MOST_FACTORS = 8  # of a power that becomes a product
_SMALL_INTEGERS, _OTHER_REALS = (torch.int16, torch.int8, torch.uint8), (torch.float16, torch.bfloat16, torch.float64)
_ANY: Any = None


class Value:
    if TYPE_CHECKING:  # the end of this module sets them
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _ANY
        __floordiv__ = __mod__ = __and__ = __or__ = __xor__ = __neg__ = __abs__ = _ANY
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _ANY

    def __init__(self, op: str, kind: str, *arguments: Value, held: Any = None, q: Any = None) -> None:
        self.op, self.kind, self.arguments, self.held = op, kind, arguments, held
        self.line = -1  # in its program, once that is written
        for argument in arguments:
            q = argument.q if q is None else q
        self.q: Any = q  # of the call, while a user's function is traced

    @property
    def device(self) -> torch.device | None:
        return None if self.q is None else self.q.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if self.kind == BOOL else torch.int64 if self.kind == INTEGER else torch.float32

    def __bool__(self) -> bool:
        raise NotImplementedError("it branches on an index or a score, where torch.where, & or | could be traced")

    def __iter__(self) -> Any:
        raise NotImplementedError("it iterates over an index or a score")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "where":
            return lambda condition, other: where(condition, self, other)
        return functools.partial(_function(name), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.where:
            return where(args[1], args[0], *args[2:], **(kwargs or {}))
        return _function(function.__name__)(*args, **(kwargs or {}))


def number(x: Any) -> Value:
    if isinstance(x, bool):
        return Value("number", BOOL, held=x)
    if isinstance(x, (int, torch.SymInt, float, torch.SymFloat)):
        return Value("number", REAL if isinstance(x, (float, torch.SymFloat)) else INTEGER, held=x)
    if isinstance(x, numbers.Real):
        return number(int(x) if isinstance(x, numbers.Integral) else float(x))
    raise NotImplementedError(f"it computes with a {type(x).__name__}")


def value(x: Any) -> Value:
    """Of a Value, a number, or a tensor with one element."""
    if isinstance(x, Tensor):
        if x.numel() != 1:
            raise NotImplementedError(f"it uses a whole tensor of shape {tuple(x.shape)}, and not one element of it")
        return read(x, *[0] * x.dim())
    if not isinstance(x, Value):
        return number(x)
    if x.op == "read" and len(x.arguments) < x.held.dim():
        raise NotImplementedError("it takes a row of a tensor, and not one element")
    return x


def read(tensor: Tensor, *indices: Any, op: str = "read") -> Value:
    if tensor.is_complex() or len(indices) > tensor.dim() or tensor.numel() == 0:
        raise NotImplementedError(f"it reads a {tensor.dtype} tensor of shape {tuple(tensor.shape)} in another way")
    given = [value(index) for index in indices]
    if any([index.kind != INTEGER for index in given]):
        raise NotImplementedError("it indexes a tensor by something other than integers")
    found = Value(op, _kind(tensor.dtype), *given, held=tensor)
    if found.q is not None and tensor.dtype == torch.float64 and found.q.dtype != torch.float64:
        raise NotImplementedError("it reads a float64 tensor, and kernels compute in float32")
    return found


def cast(x: Any, kind: str) -> Value:
    x = value(x)
    if x.kind == kind:
        return x
    if kind == BOOL:
        return _compare("ne", x, 0)
    if x.op == "number" and (kind == REAL or x.kind == BOOL):
        return number(x.held * (1.0 if kind == REAL else 1))
    return Value("cast", kind, x)


def where(condition: Any, input: Any, other: Any) -> Value:
    a, b = _alike(BOOL, input, other)
    return Value("where", a.kind, cast(condition, BOOL), a, b)


def _kind(dtype: torch.dtype) -> str:
    return BOOL if dtype == torch.bool else REAL if dtype.is_floating_point else INTEGER


def _alike(least: str, *given: Any) -> list[Value]:
    """Promoted to one kind."""
    found = [value(x) for x in given]
    kinds = [least, *[x.kind for x in found]]
    return [cast(x, REAL if REAL in kinds else INTEGER if INTEGER in kinds else BOOL) for x in found]


def _apply(op: str, least: str, *given: Any) -> Value:
    alike = _alike(least, *given)
    return Value(op, alike[0].kind, *alike)


def _compare(op: str, a: Any, b: Any) -> Value:
    return Value(op, BOOL, *_alike(INTEGER, a, b))


def _arithmetic(op: str, on_bools: str) -> Callable[..., Value]:
    def apply(input: Any, other: Any) -> Value:
        a, b = _alike(BOOL, input, other)
        return Value(on_bools if a.kind == BOOL else op, a.kind, a, b)

    return apply


def _bitwise(op: str, *given: Any) -> Value:
    if (found := _apply(op, BOOL, *given)).kind == REAL:
        raise NotImplementedError(f"it applies a bitwise {op} to reals")
    return found


def _logical(op: str, *given: Any) -> Value:
    return Value(op, BOOL, *[cast(x, BOOL) for x in given])


def _floored(op: str, input: Any, other: Any) -> Value:
    a, b = _alike(INTEGER, input, other)
    if a.kind == REAL:
        return (a / b).floor() if op == "floor_divide" else a - (a / b).floor() * b
    if b.op == "number" and b.held == 0:
        raise ZeroDivisionError("it divides an integer by zero")
    return Value(op, INTEGER, a, b if b.op == "number" else where(b == 0, 1, b))  # a hidden score must not raise


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return _apply("div", REAL, input, other)
    if rounding_mode == "floor":
        return _floored("floor_divide", input, other)
    a, b = _alike(INTEGER, input, other)
    return where((a < 0) ^ (b < 0), -(abs(a) // abs(b)), abs(a) // abs(b))


def _pow(input: Any, exponent: Any) -> Value:
    if isinstance(exponent, int) and 1 <= exponent <= _MOST_FACTORS:
        return functools.reduce(lambda a, b: a * b, [value(input)] * exponent)
    if _alike(INTEGER, input, exponent)[0].kind == INTEGER:
        raise NotImplementedError("it raises an integer to an integer power, where a real base could be traced")
    return _apply("pow", REAL, input, exponent)


def _extreme(op: str, input: Any, other: Any) -> Value:
    a, b = _alike(BOOL, input, other)
    if a.kind != REAL:
        return Value(op if a.kind == INTEGER else "and" if op == "minimum" else "or", a.kind, a, b)
    # Spelled out, it passes NaN on and shares the gradient of a tie, as torch's does.
    return where(a == b, a * 0.5 + b * 0.5, where((a < b if op == "minimum" else a > b) | (a != a), a, b))


def _clamp(input: Any, min: Any = None, max: Any = None) -> Value:
    x = value(input)
    if min is not None:
        x, low = _alike(INTEGER, x, min)
        x = where(x < low, low, x) if x.kind == REAL else Value("maximum", INTEGER, x, low)
    if max is not None:
        x, high = _alike(INTEGER, x, max)
        x = where(x > high, high, x) if x.kind == REAL else Value("minimum", INTEGER, x, high)
    return x


def _shifted(input: Any, other: Any, left: bool) -> Value:
    if not isinstance(other, int):
        raise NotImplementedError("it shifts by a number of bits that is not a Python integer")
    return value(input) * (1 << other) if left else value(input) // (1 << other)


def _rounded(rule: Callable[[Value], Value]) -> Callable[[Any], Value]:
    return lambda input: rule(value(input)) if value(input).kind == REAL else value(input)


def _to_even(x: Value) -> Value:
    below = x.floor()
    return below + ((x - below > 0.5) | ((x - below == 0.5) & (below % 2 == 1)))


def _to(input: Any, *given: Any, dtype: Any = None, device: Any = None) -> Value:
    for each in given:
        dtype = each if isinstance(each, torch.dtype) else each.dtype if isinstance(each, (Tensor, Value)) else dtype
    # A real stays as precise as it is. An integer would be rounded, or wrap round, in another way than in torch.
    if dtype in _SMALL_INTEGERS or (dtype in _OTHER_REALS and value(input).kind == INTEGER):
        raise NotImplementedError(f"it converts to {dtype}, where int64 or float32 could be traced")
    return value(input) if dtype is None else cast(input, _kind(dtype))


def _filled(like: Any, size: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Value:
    if len(size) > 0:
        raise NotImplementedError(f"it makes a tensor of shape {tuple(size)}")
    return cast(fill_value, _kind(like.dtype if dtype is None else dtype))


def _item(input: Any, index: Any) -> Value:
    indices = index if isinstance(index, tuple) else (index,)
    if isinstance(input, Tensor):
        return read(input, *indices)
    if input.op != "read":
        raise NotImplementedError("it takes a part of an index or a score")
    return read(input.held, *input.arguments, *indices)


def _softplus(input: Any) -> Value:
    x = cast(input, REAL)
    return x.maximum(0) + (1 + (-abs(x)).exp()).log()


_BINARY: dict[str, Callable[..., Value]] = {
    "add": _arithmetic("add", "or"),
    "mul": _arithmetic("mul", "and"),
    "sub": lambda input, other: _apply("sub", INTEGER, input, other),
    "truediv": _div,
    "floordiv": functools.partial(_floored, "floor_divide"),
    "mod": functools.partial(_floored, "remainder"),
    "pow": _pow,
    "lshift": lambda input, other: _shifted(input, other, True),
    "rshift": lambda input, other: _shifted(input, other, False),
    **{op: functools.partial(_bitwise, op) for op in ("and", "or", "xor")},
}
_OPERATORS: dict[str, Callable[..., Value]] = {
    **_BINARY,
    **{f"r{name}": (lambda a, b, apply=apply: apply(b, a)) for name, apply in _BINARY.items()},  # type: ignore[misc]
    **{op: functools.partial(_compare, op) for op in COMPARISONS},
    "gt": lambda a, b: _compare("lt", b, a),
    "ge": lambda a, b: _compare("le", b, a),
    "neg": functools.partial(_apply, "neg", INTEGER),
    "abs": functools.partial(_apply, "abs", INTEGER),
    "pos": value,
    "invert": functools.partial(_bitwise, "not"),
    "getitem": _item,
}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **_OPERATORS,
    **{f"__{name}__": apply for name, apply in _OPERATORS.items()},
    **{op: functools.partial(_apply, op, REAL) for op in MATHS},
    **{f"bitwise_{op}": functools.partial(_bitwise, op) for op in ("and", "or", "xor", "not")},
    **{f"logical_{op}": functools.partial(_logical, op) for op in ("and", "or", "xor", "not")},
    **{op: functools.partial(_extreme, op) for op in ("minimum", "maximum")},
    "div": _div,
    "fmod": lambda input, other: input - _div(input, other, rounding_mode="trunc") * other,
    "square": lambda input: _pow(input, 2),
    "reciprocal": lambda input: _div(1, input),
    "rsqrt": lambda input: 1 / value(input).sqrt(),
    "log1p": lambda input: (1 + value(input)).log(),
    "log10": lambda input: value(input).log() / math.log(10),
    "expm1": lambda input: value(input).exp() - 1,
    "sign": lambda input: cast(cast(value(input) > 0, INTEGER) - (value(input) < 0), value(input).kind),
    "floor": _rounded(lambda x: Value("floor", REAL, x)),
    "ceil": _rounded(lambda x: -(-x).floor()),
    "trunc": _rounded(lambda x: where(x < 0, x.ceil(), x.floor())),
    "round": _rounded(_to_even),
    "relu": lambda input, inplace=False: where(value(input) <= 0, 0, input),
    "silu": lambda input, inplace=False: input * value(input).sigmoid(),
    "softplus": _softplus,
    "log_sigmoid": lambda input: -_softplus(-value(input)),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min, None),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "where": where,
    "masked_fill": lambda input, mask, value: where(mask, cast(value, _kind(input.dtype)), input),
    "to": _to,
    **{
        name: functools.partial(_to, dtype=getattr(torch, name))
        for name in ("float", "double", "half", "bfloat16", "long", "int", "bool")
    },
    **dict.fromkeys(("clone", "contiguous"), value),
    "new_full": _filled,
    "new_zeros": lambda input, size, **options: _filled(input, size, 0, **options),
    "new_ones": lambda input, size, **options: _filled(input, size, 1, **options),
    "full_like": lambda input, fill_value, **options: _filled(input, (), fill_value, **options),
    "zeros_like": lambda input, **options: _filled(input, (), 0, **options),
    "ones_like": lambda input, **options: _filled(input, (), 1, **options),
}
_SYNONYMS = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "__rdiv__": "rtruediv"},
    **{"floor_divide": "floordiv", "remainder": "mod", "negative": "neg", "absolute": "abs", "clip": "clamp"},
    **{"min": "minimum", "max": "maximum", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
    **{"not_equal": "ne", "type": "to", "type_as": "to", "rsub": "__rsub__"},
}


def _function(name: str) -> Callable[..., Value]:
    name = _SYNONYMS.get(name, name)
    if name not in _FUNCTIONS:
        raise NotImplementedError(f"it uses {name}, which is not among the operations that kernels have")
    return _FUNCTIONS[name]


def _method(name: str) -> Callable[..., Value]:
    return lambda *given: _OPERATORS[name](*given)


for _name in _OPERATORS:
    setattr(Value, f"__{_name}__", _method(_name))
