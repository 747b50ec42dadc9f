"""torch's `flex_attention`."""

from ._function import flex_attention
from ._supply import supply as _patch  # noqa: F401

__all__ = ["flex_attention"]
