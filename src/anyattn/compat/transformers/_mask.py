"""The mask function that is registered with transformers, and the value that it gives a model's layers."""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..._features.tracing import is_compiling
from .._offsets import packed
from ._layout import Documents, Frame, Layout, documents_from_starts, lay_out, real_keys
from ._pattern import Queries, read


def attention_mask(attention_mask: Any = None, **arguments: Any) -> ModelMask:
    """transformers' `AttentionMaskInterface` function. The result is for `attention_forward`."""
    # `generate` makes the masks of a static cache ahead of the model, which then asks again.
    if isinstance(attention_mask, ModelMask):
        return attention_mask
    # It reads closures and tensors on the host: one graph break, before the layers, is the cheapest way to do that.
    return (torch.compiler.disable(_make) if is_compiling() else _make)(attention_mask, arguments)


def _make(padding: Tensor | None, arguments: dict[str, Any]) -> ModelMask:
    return ModelMask(padding, arguments)


class ModelMask:
    """A model's mask as structure, shared by its layers.

    A layer that computes attention by itself uses it as a tensor. It then becomes the additive mask of "eager".
    """

    ndim = 4
    requires_grad = False

    def __init__(self, padding: Tensor | None, arguments: dict[str, Any]) -> None:
        positions = arguments.get("cache_position")
        if "q_length" in arguments or positions is None:
            q_len, q_offset, device = arguments["q_length"], int(arguments["q_offset"]), arguments["device"]
        else:  # transformers 4
            q_len, q_offset, device = len(positions), int(positions[0]), positions.device
        batch, kv_len, kv_offset = arguments["batch_size"], arguments["kv_length"], int(arguments["kv_offset"])
        self.dtype, self.device = arguments.get("dtype", torch.float32), torch.device(device)
        self._arguments = {**arguments, "attention_mask": padding, "allow_is_bidirectional_skip": False}
        if isinstance(arguments.get("q_offset"), Tensor):
            self._arguments["q_offset"] = q_offset  # a static cache goes on counting in that tensor
        if padding is not None:
            padding = torch.nn.functional.pad(padding, (-kv_offset, kv_offset + kv_len - padding.shape[1]))
        self._frame = Frame(batch, q_len, kv_len, q_offset, kv_offset, self.device)
        self.sizes = batch, q_len, kv_len
        self._pattern = read(arguments["mask_function"], Queries(q_offset, q_len, self.device))
        starts = self._pattern.documents
        self._documents = None if starts is None else documents_from_starts(starts.expand(batch, -1))
        self._real = real_keys(self._pattern, padding, self._frame)
        self._layout = lay_out(self._pattern, self._real, self._documents, self._frame)
        # transformers looks for documents only when there is no cache, and most models make one even in training.
        # Padding is often numbered 0 too, and a mask with padding speaks for itself.
        unpadded = q_len == kv_len > 1 and self._real.whole
        self._may_restart = starts is None and self._pattern.right == 0 and unpadded
        self._memo: dict[str, Any] = {}

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._frame.batch, 1, self._frame.q_len, self._frame.kv_len))

    def layout(self, options: dict[str, Any], may_flatten: bool) -> Layout:
        """For a layer with these keyword arguments, which may describe documents that the mask function never saw."""
        source = options.get("cu_seq_lens_q")
        if source is None and self._may_restart:
            source = options.get("position_ids")
        if source is None and (may_flatten or not self._layout.flat):
            return self._layout
        if is_compiling():
            return self._with_documents(source, options, may_flatten)
        known = self._memo.get("layout")
        if known is None or known[0] is not source or known[1] != may_flatten:
            known = self._memo["layout"] = source, may_flatten, self._with_documents(source, options, may_flatten)
        return known[2]

    def _with_documents(self, source: Any, options: dict[str, Any], may_flatten: bool) -> Layout:
        documents = stated_documents(options) or self._documents or self._restarts(source)
        if documents is None:
            return self._layout
        return lay_out(self._pattern, self._real, documents, self._frame, may_flatten)

    def _restarts(self, position_ids: Any) -> Documents | None:
        batch, length = self._frame.batch, self._frame.q_len
        if not isinstance(position_ids, Tensor) or position_ids.shape not in ((1, length), (batch, length)):
            return None
        starts = position_ids == position_ids.amin(1, keepdim=True)
        if not is_compiling() and not starts[:, 1:].any():
            return None
        starts[:, 0] = True
        return documents_from_starts(starts.expand(batch, -1))

    def dense(self) -> Tensor:
        if "dense" not in self._memo:
            from transformers.masking_utils import eager_mask

            self._memo["dense"] = eager_mask(**self._arguments)
        return self._memo["dense"].to(self.device)

    def dim(self) -> int:
        return 4

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> ModelMask:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype != self.dtype:
            return self.dense().to(*args, **kwargs)
        moved = copy.copy(self)
        moved.device = like.device
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda each: each.dense() if isinstance(each, cls) else each, (args, kwargs or {}))
        return function(*args, **kwargs)


def stated_documents(options: dict[str, Any]) -> Documents | None:
    """The documents that a flattening collator or a vision tower has spelled out."""
    q_offsets, kv_offsets = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if q_offsets is None and kv_offsets is None:
        return None
    if q_offsets is None or kv_offsets is None:
        raise ValueError("only one of cu_seq_lens_q and cu_seq_lens_k was given; a packed batch needs both")
    seqs = packed(q_offsets, kv_offsets, options.get("max_length_q"), options.get("max_length_k"))
    return Documents(seqs, q_offsets, kv_offsets)


def _on_dense(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.dense(), name)(*args)


for _name in "getitem add radd sub rsub mul rmul truediv neg eq ne lt le gt ge".split():
    setattr(ModelMask, f"__{_name}__", _on_dense(f"__{_name}__"))
