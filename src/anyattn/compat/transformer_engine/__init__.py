"""TransformerEngine's `DotProductAttention`, standing alone or as a patch of the real class."""

from ._module import DotProductAttention
from ._supply import supply as _patch  # noqa: F401

__all__ = ["DotProductAttention"]
