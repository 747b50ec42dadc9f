"""Masks that store no flag for each score. `&`, `|` and `~` combine them with each other and with bool tensors.

Query `i` and key `j` are counted inside their sequence, and a query's position `p` is `i + kv_len - q_len`.
"""

from .._features.visibility import Mask
from ._constructors import band, blocks, chunks, intervals, predicate, prefix, selected, spans
from ._picture import picture

__all__ = ["Mask", "band", "blocks", "chunks", "intervals", "picture", "predicate", "prefix", "selected", "spans"]
