"""One sequence, or one packed batch, split over the ranks of a `torch.distributed` group."""

from ._api import attention, explain
from ._sharding import Sharding

__all__ = ["Sharding", "attention", "explain"]
