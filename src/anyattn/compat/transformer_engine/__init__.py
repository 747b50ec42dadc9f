"""TransformerEngine's `DotProductAttention`, standing alone or as a patch of the real class."""

from ._module import DotProductAttention
from ._supply import supply as _patch

__all__ = ["DotProductAttention", "_patch"]
