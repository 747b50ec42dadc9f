"""A `core_attention` module for megatron-core, a helper that puts it into a spec, and a patch of the stock ones."""

from ._module import CoreAttention
from ._spec import replace_core_attention
from ._supply import supply as _patch  # noqa: F401

__all__ = ["CoreAttention", "replace_core_attention"]
