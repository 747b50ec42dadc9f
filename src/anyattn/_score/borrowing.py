"""Gradients for the tensors that a score function reads, when the function itself could not be traced.

The function first runs on a single score, to find those tensors. In each later run, torch's operations get a part of
`Call.captured` in place of each, so that autograd sees only the operands of the pass.
"""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map

from .programs import Opaque

_LOST = (
    "score reads a tensor that requires a gradient, but only for some indices or as an argument of vmap, so the "
    "gradient would be lost; read it directly in every call of the function, and choose with torch.where"
)


class _Watching(TorchFunctionMode):
    """Passes each tensor that comes from outside the function through `outside`."""

    def __init__(self, *own: Tensor) -> None:
        super().__init__()
        self._own = {id(x): x for x in own}

    def outside(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def seen(x: Any) -> Any:
            return self.outside(x) if isinstance(x, Tensor) and x.is_floating_point() and id(x) not in self._own else x

        args, kwargs = tree_map(seen, (args, kwargs or {}))
        found = function(*args, **kwargs)
        self._own.update({id(x): x for x in tree_flatten(found)[0] if isinstance(x, Tensor) and x.is_floating_point()})
        return found


class Finding(_Watching):
    def __init__(self, is_learned: Callable[[Tensor], bool], score: Tensor) -> None:
        super().__init__(score)
        self.found: dict[int, Tensor] = {}
        self._is_learned = is_learned

    def outside(self, tensor: Tensor) -> Tensor:
        if self._is_learned(tensor):
            self.found[id(tensor)] = tensor
        return tensor


class Borrowing(_Watching):
    def __init__(self, opaque: Opaque, captured: Any, score: Tensor) -> None:
        super().__init__(score)
        # In a backward pass, what the function works out needs a gradient too. `check_leaves` takes over there.
        originals, self._recording = opaque.learned, opaque.recording and not score.requires_grad
        parts = captured.split([x.numel() for x in originals]) if originals else ()
        self._parts = {id(x): part.view(x.shape).to(x.device, x.dtype) for x, part in zip(originals, parts)}

    def outside(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._parts and tensor.requires_grad and self._recording:
            raise RuntimeError(_LOST)
        return self._parts.get(id(tensor), tensor)


def check_leaves(result: Tensor, leaves: list[Tensor]) -> None:
    """Raises if the result depends on any other tensor that requires a gradient."""
    waiting, seen = [result.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [later for later, _ in node.next_functions]
            if hasattr(node, "variable") and not any(node.variable is leaf for leaf in leaves):
                raise RuntimeError(_LOST)
