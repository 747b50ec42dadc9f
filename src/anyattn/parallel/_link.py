"""All use of `torch.distributed`. gloo moves only host memory, so GPU tensors are staged there for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

Arrival = Callable[[], "list[Tensor]"]


class Link:
    """This rank's place in a process group."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("group needs torch.distributed: call init_process_group first, and start with torchrun")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}; it must be a process group that holds this rank, or None for all")
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)
        self._staged = "nccl" not in str(dist.get_backend(group)) and "gloo" in str(dist.get_backend(group))

    def swap(self, sent: Sequence[Tensor], target: int, count: int, source: int, tag: int) -> Arrival:
        """Starts sending to `target` and receiving `count` tokens from `source`. Call the result to wait for both."""
        outgoing = [self._wire(tensor) for tensor in sent]
        incoming = [tensor.new_empty((len(tensor), count, *tensor.shape[2:])) for tensor in outgoing]
        operations = [
            dist.P2POp(operation, tensor, dist.get_global_rank(self.group, peer), self.group, 2 * tag + n)
            for operation, tensors, peer in ((dist.isend, outgoing, target), (dist.irecv, incoming, source))
            for n, tensor in enumerate(tensors)
            if tensor.numel()
        ]
        works = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> list[Tensor]:
            for work in works:
                work.wait()
            operations.clear()  # they kept the outgoing tensors alive
            return list(map(self._arrived, incoming, sent))

        return wait

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked as `[ranks, ...]`."""
        outgoing = self._wire(tensor)
        incoming = outgoing.new_empty((self.ranks, *tensor.shape))
        dist.all_gather(list(incoming), outgoing, self.group)
        return self._arrived(incoming, tensor)

    def transpose(self, tensor: Tensor) -> Tensor:
        """Part r of `[ranks, ...]` goes to rank r, and part r of the result comes from it."""
        outgoing = self._wire(tensor)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        return self._arrived(incoming, tensor)

    def poll(self, value: Any, like: object) -> list[Any]:
        """Gathers a Python value from every rank. NCCL uses the current GPU, so this switches to that of `like`."""
        values = [None] * self.ranks
        with torch.cuda.device(like.device if isinstance(like, Tensor) and like.is_cuda else -1):
            dist.all_gather_object(values, value, self.group)
        return values

    def _wire(self, tensor: Tensor) -> Tensor:
        if not self._staged:
            return tensor.contiguous()
        staged = tensor.cpu().contiguous()
        return staged.view(torch.float16) if staged.dtype == torch.bfloat16 else staged  # old gloo lacks bfloat16

    def _arrived(self, tensor: Tensor, like: Tensor) -> Tensor:
        return tensor.view(like.dtype).to(like.device)
