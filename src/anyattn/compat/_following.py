"""A program was written for the release that is installed, so a supplied function follows that release's convention."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Mapping
from typing import Any, Callable

from torch import Tensor

from ._installed import Installed
from ._tally import left

Definitions = dict[str, ast.FunctionDef]


def following(installed: Installed | None, names: Mapping[str, object]) -> dict[str, object]:
    """`names`, with each function taking the installed one's parameters and giving its results.

    A call that anyattn refuses goes to the installed function, if that loads.
    """
    if installed is None:
        return dict(names)
    definitions = _definitions(installed.source)
    return {
        name: _handing_over(installed, name, _reshaped(value, name, definitions))
        if inspect.isfunction(value)
        else value
        for name, value in names.items()
    }


def _handing_over(installed: Installed, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except NotImplementedError as refusal:
            try:
                theirs = installed.run()[name]
            except (ImportError, KeyError) as failure:
                raise refusal from failure
        left[f"calls left to the installed {installed.name}"] += 1
        return theirs(*args, **kwargs)

    call.__module__, call.__name__, call.__qualname__ = installed.name, name, name  # where pickle will look for it
    return call


def _reshaped(ours: Callable[..., Any], name: str, definitions: Definitions) -> Callable[..., Any]:
    if name not in definitions:
        return ours
    own, declared = inspect.signature(ours).parameters, definitions[name].args
    order = [] if declared.vararg else [argument.arg for argument in declared.args]
    defaults = dict(zip(reversed(order), map(_literal, reversed(declared.defaults))))
    results, always = _results(definitions[name], definitions)
    # FlashAttention 3 gave the LSE unasked until it got this argument.
    asked = {"return_attn_probs": True} if always and "return_attn_probs" in own.keys() - order else {}
    if not results and order == list(own)[: len(order)]:
        return ours
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())

    @functools.wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(order or own):
            raise TypeError(f"{name}() takes at most {len(order or own)} arguments, but got {len(args)}")
        given = dict(**dict(zip(order or own, args)), **kwargs)
        for key in [key for key in order if key in given and key not in own]:
            if given[key] is None or (not isinstance(given[key], Tensor) and given[key] == defaults.get(key)):
                del given[key]
            elif not takes_any:
                raise NotImplementedError(f"anyattn's {name} does not take {key}")
        found = ours(**{**given, **asked})
        if not results or (isinstance(found, tuple) and len(found) == len(results)):
            return found
        if isinstance(found, Tensor) and not always:
            return found
        return _rearranged(found, results, given)

    if order:
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        parameters = [inspect.Parameter(key, kind, default=defaults.get(key, empty)) for key in order]
        parameters += [each for key, each in own.items() if each.kind is each.KEYWORD_ONLY and key not in order]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]  # ring attention reads it
    return call


def _rearranged(found: Any, results: list[str], given: dict[str, Any]) -> tuple[Any, ...]:
    """Releases differ in how many results they give. Beside ours, those are arguments or workspace."""
    if isinstance(found, Tensor):  # a backward pass gives its row sums, after the gradients that it filled
        return (*map(given.get, results[:-1]), found)
    rest = (found[1] if name.endswith("lse") else given.get(name) for name in results[1:])
    return (found[0], *rest)


def _definitions(source: str) -> Definitions:
    """The file's functions, and as `Class.apply` the forward of each autograd function."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):
        return {}
    found = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    for owner in (node for node in body if isinstance(node, ast.ClassDef)):
        forwards = (node for node in owner.body if isinstance(node, ast.FunctionDef) and node.name == "forward")
        found.update((f"{owner.name}.apply", node) for node in forwards)
    return found


def _results(function: ast.FunctionDef, definitions: Definitions) -> tuple[list[str], bool]:
    """The names in the tuple that a function can return at its end, and whether it always does."""
    last = function.body[-1]
    value = last.value if isinstance(last, ast.Return) else None
    if isinstance(value, ast.Call) and (callee := ast.unparse(value.func)) in definitions:
        return _results(definitions[callee], {name: each for name, each in definitions.items() if name != callee})
    choices = (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,)
    chosen = next((choice for choice in choices if isinstance(choice, ast.Tuple)), None)
    if chosen is None:
        return [], False
    names = [ast.unparse(item) for item in chosen.elts]
    if names[-1].startswith("*"):  # FlashAttention 3's two accumulators
        names[-1:] = ["", ""]
    returns = (node.value for node in ast.walk(function) if isinstance(node, ast.Return))
    return names, chosen is value and not any(isinstance(each, ast.Name) for each in returns)


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None
