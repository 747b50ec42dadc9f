"""torch's `scaled_dot_product_attention` and `varlen_attn`."""

from ._function import scaled_dot_product_attention
from ._supply import supply as _patch  # noqa: F401
from ._varlen import varlen_attn

__all__ = ["scaled_dot_product_attention", "varlen_attn"]
