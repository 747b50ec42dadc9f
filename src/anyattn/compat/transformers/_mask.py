"""The mask function that is registered with transformers, and the value that it gives a model's layers."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map

from ..._features.snapshots import is_capturing
from ..._features.tracing import is_plainly_eager
from ._documents import are_positions, restarts
from ._layout import Layout, lay_out
from ._pattern import Frame, Pattern, read

# The keywords that carry a batch's positions and padding through a model that would not pass them on.
POSITIONS, PADDING = "anyattn_position_ids", "anyattn_padding"
_ALL = slice(None)
# torch.compile follows neither `copy.copy` nor `__dict__`.
_STATE = tuple("dtype device _arguments _keep _frame _pattern _positions _is_cross _usual _known _layers".split())


def attention_mask(**arguments: Any) -> Any:
    """transformers' `AttentionMaskInterface` function. The result is for `attention_forward`."""
    if isinstance(arguments.get("attention_mask"), ModelMask):
        return arguments["attention_mask"]
    if is_context_parallel():
        from transformers.masking_utils import sdpa_mask

        return sdpa_mask(**arguments)
    return ModelMask(arguments)


def is_context_parallel() -> bool:
    """torch's context parallelism gives each rank some tokens, and finds the others' only inside its own SDPA."""
    function = torch.nn.functional.scaled_dot_product_attention
    return function is not torch._C._nn.scaled_dot_product_attention and "torch.distributed" in function.__module__


class ModelMask:
    """A model's mask as structure, shared by its layers. Like a dense mask, it is a copy of what it was made from.

    A layer that computes attention by itself uses it as a tensor. It then becomes the additive mask of "eager".
    """

    ndim = 4
    requires_grad = False

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments = {**arguments, "allow_is_bidirectional_skip": False}
        if "q_length" in arguments:
            q_len, q_offset, device = arguments["q_length"], arguments["q_offset"], torch.device(arguments["device"])
        else:  # transformers 4
            positions = arguments["cache_position"]
            q_len, q_offset, device = positions.shape[0], positions[0], positions.device
        batch, kv_len, kv_offset = arguments["batch_size"], arguments["kv_length"], arguments["kv_offset"]
        may_look = is_plainly_eager() and not is_capturing(device)
        q_offset, kv_offset = [_now(x, may_look and q_len > 1) for x in (q_offset, kv_offset)]
        if isinstance(q_offset, Tensor) and q_len == kv_len and not isinstance(kv_offset, Tensor):
            q_offset = kv_offset  # the queries are the keys
        if "q_offset" in arguments:
            arguments["q_offset"] = q_offset
        self._keep = None
        if (padding := arguments.get("attention_mask")) is not None:
            arguments["attention_mask"] = padding = padding.to(device, torch.bool, copy=True)
            self._keep = _columns(padding, kv_offset, kv_len)
        self.dtype, self.device = arguments.get("dtype", torch.float32), device
        self._frame = Frame(batch, q_len, kv_len, q_offset, kv_offset, device)
        self._pattern = read(arguments["mask_function"], self._frame, may_look, bool(arguments.get("use_vmap")))
        self._positions: Tensor | None = None
        self._is_cross = False
        self._usual: Layout | None = None  # for a layer that has nothing to add
        self._known: dict[Any, Any] = {}  # what the first layer worked out for the others
        self._layers: set[int] = set()

    def told(self, position_ids: Any, is_cross: bool) -> ModelMask:
        """With what transformers knew when it asked for the mask, and does not tell a mask function."""
        frame = self._frame
        if frame.q_len == 1:
            return self
        mask = self._copy()
        mask._is_cross, mask._usual, mask._known, mask._layers = is_cross, None, {}, set()
        if not is_cross and are_positions(position_ids, frame.batch, frame.q_len):
            mask._positions = position_ids.clone()
        if not (is_plainly_eager() and mask._pattern.predicates):  # made here, it serves layers that are compiled alone
            mask._usual = mask._laid_out(frame.kv_len, {}, None, True, frame.device)
        return mask

    def layout(self, layer: Any, kv_len: int, options: dict[str, Any], bare: bool, device: torch.device) -> Layout:
        """For a layer with these keyword arguments, which may tell of documents that the mask function never saw."""
        frame, offsets, positions = self._frame, None, None
        if frame.q_len > 1 and not self._is_cross:
            offsets = options.get("cu_seq_lens_q", options.get("cu_seq_lens_k"))
            positions = options.get(POSITIONS, options.get("position_ids")) if self._positions is None else None
        own = offsets is None and positions is None
        is_usual = own and bare and frame.kv_len == kv_len and frame.device == device
        if is_usual and self._usual is not None:
            return self._usual
        stated = {} if offsets is None else options
        if not is_plainly_eager():
            return self._laid_out(kv_len, stated, positions, bare, device)
        if not own:  # a layer's tensors may have been refilled by the time that it runs again
            if id(layer) in self._layers:
                self._layers.clear()
                self._known.clear()
            self._layers.add(id(layer))
        key = kv_len, bare, device, id(offsets), id(positions)
        if key not in self._known:  # it holds the tensors, so that no others get their ids
            self._known[key] = self._laid_out(kv_len, stated, positions, bare, device), offsets, positions
        if is_usual and not self._pattern.predicates:
            self._usual = self._known[key][0]
        return self._known[key][0]

    def last_row(self, batch: int, kv_len: int, dtype: torch.dtype) -> tuple[slice | None, Tensor | None] | None:
        """The keys that a single query sees, if not all, and an additive mask of their padding.

        None if it takes more than that to say, or if some query sees no key.
        """
        if (key := (batch, kv_len, dtype)) not in self._known:
            self._known[key] = None
            frame, (left, right, chunks, spans, _, predicates) = self._frame, self._pattern
            if frame[:3] == (batch, 1, kv_len) and not (chunks or spans or predicates):
                own = int(frame.q_offset - frame.kv_offset)
                first = 0 if left is None else max(0, own - left)
                end = kv_len if right is None else min(kv_len, own + right + 1)
                keys = slice(first, end) if end - first < kv_len else None
                keep = None if self._keep is None else self._keep[:, None, None, first:end]
                if first < end and (keep is None or keep.all()):
                    self._known[key] = keys, None
                elif keep is not None and keep.any(-1).all():
                    self._known[key] = keys, keep.to(dtype).log()
        return self._known[key]

    def _laid_out(
        self, kv_len: int, stated: dict[str, Any], positions: Any, bare: bool, device: torch.device
    ) -> Layout:
        frame, keep, pattern = self._frame, self._keep, self._pattern
        packing = {**stated, "position_ids": self._positions if positions is None else positions}
        if kv_len != frame.kv_len:
            frame, keep = self._with_newest(kv_len)
        if is_plainly_eager() or len(pattern.predicates) == 0:
            return lay_out(pattern, frame, keep, packing, bare, device)
        # A graph cannot hold a predicate.
        return Layout(lay_out(Pattern(), frame, keep, packing, False, device).seqs, None, self._visible().to(device))

    def _with_newest(self, kv_len: int) -> tuple[Frame, Tensor | None]:
        """The mask was sized for another layer's cache. This layer's keys are the newest, and end with its queries."""
        batch, q_len, _, q_offset, kv_offset, device = self._frame
        padding = self._arguments.get("attention_mask")
        if padding is None:
            keep = None
        elif not isinstance(q_offset, Tensor) and q_offset + q_len - kv_offset == kv_len:  # the padding was too long
            keep = _columns(padding, kv_offset, kv_len)
        else:
            keep = pad(padding, (kv_len - padding.shape[1], 0), value=True)
        return Frame(batch, q_len, kv_len, q_offset, q_offset + q_len - kv_len, device), keep

    def _visible(self) -> Tensor:
        from transformers.masking_utils import sdpa_mask

        frame = self._frame
        visible: Any = sdpa_mask(**{**self._arguments, "allow_is_causal_skip": False})
        if self._positions is None or self._positions.shape[1] != frame.kv_len:
            return visible
        numbers = restarts(self._positions, self._keep).long().cumsum(1).to(visible.device)
        return visible & (numbers[:, None, frame.kv_len - frame.q_len :, None] == numbers[:, None, None, :])

    def dense(self) -> Tensor:
        if (dense := self._known.get("dense")) is None:
            visible = self._visible()
            dense = torch.zeros_like(visible, dtype=self.dtype).masked_fill(~visible, torch.finfo(self.dtype).min)
            if is_plainly_eager():
                self._known["dense"] = dense
        return dense.to(self.device)

    def dense_for(self, options: dict[str, Any]) -> Tensor:
        """With the documents that only a layer's keyword arguments tell of."""
        mask, positions = self, options.get(POSITIONS, options.get("position_ids"))
        if self._positions is None and not self._is_cross and positions is not None:
            mask = self.told(positions, False)
        return mask.dense()

    def _copy(self) -> ModelMask:
        mask = ModelMask.__new__(ModelMask)
        for name in _STATE:
            setattr(mask, name, getattr(self, name))
        return mask

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._frame.batch, 1, self._frame.q_len, self._frame.kv_len))

    def fits(self, batch: int, q_len: int) -> bool:
        return self._frame.batch == batch and self._frame.q_len == q_len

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
        mask = self._copy()
        mask.device = like.device
        return mask

    def __getitem__(self, index: Any) -> Any:
        """A model that wants only its last logits cuts the last rows out of the mask. The others are never built."""
        frame, arguments = self._frame, self._arguments
        is_slices = type(index) is tuple and len(index) == 4 and all([type(x) is slice for x in index])
        start = index[2].start if is_slices and "q_length" in arguments else None
        if not (
            isinstance(start, int) and -frame.q_len < start < 0 and index == (_ALL, _ALL, slice(start, None), _ALL)
        ):
            return self.dense()[index]
        last = ModelMask({**arguments, "q_length": -start, "q_offset": frame.q_offset + frame.q_len + start})
        last._positions = self._positions
        return last.dense()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda each: each.dense() if isinstance(each, cls) else each, (args, kwargs or {}))
        return function(*args, **kwargs)


def _now(offset: Any, may_read: bool) -> Any:
    """A static cache goes on counting in the tensor that it hands over."""
    return offset if not isinstance(offset, Tensor) else int(offset) if may_read else offset.reshape(()).clone()


def _columns(padding: Tensor, kv_offset: Any, kv_len: int) -> Tensor:
    """Keys past the end of the padding mask are a static cache's empty slots."""
    if isinstance(kv_offset, Tensor):
        return pad(padding, (0, kv_len))[:, torch.arange(kv_len, device=padding.device) + kv_offset]
    if padding.shape[1] < kv_offset + kv_len:
        padding = pad(padding, (0, kv_offset + kv_len - padding.shape[1]))
    return padding[:, kv_offset : kv_offset + kv_len]


def _on_dense(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.dense(), name)(*args)


for _name in "add radd sub rsub mul rmul truediv neg eq ne lt le gt ge".split():
    setattr(ModelMask, f"__{_name}__", _on_dense(f"__{_name}__"))
