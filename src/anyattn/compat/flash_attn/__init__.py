"""FlashAttention 2's `flash_attn` package. `bert_padding` and `cute` are as there; `fa3` is FlashAttention 3."""

from . import bert_padding, cute, fa3
from ._fa2 import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from ._supply import VERSION as __version__
from ._supply import supply as _patch

__all__ = [
    "__version__",
    "_patch",
    "bert_padding",
    "cute",
    "fa3",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
