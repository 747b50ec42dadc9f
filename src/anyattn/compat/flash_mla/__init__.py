"""FlashMLA's `flash_mla` package, and the patch that supplies it."""

from ._cache import flash_mla_with_kvcache
from ._schedule import FlashMLASchedMeta, get_mla_decoding_metadata, get_mla_metadata, has_legacy
from ._sparse import flash_mla_sparse_fwd
from ._supply import supply as _patch  # noqa: F401
from ._varlen import flash_attn_varlen_func, flash_attn_varlen_kvpacked_func, flash_attn_varlen_qkvpacked_func

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "has_legacy",
]
