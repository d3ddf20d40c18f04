"""FlashAttention 2's Python interface, on any device that anyattn serves."""

from anyattn.integrations import _tensors  # noqa: F401  (First, as it explains a missing PyTorch.)
from anyattn.integrations.flash_attn import bert_padding
from anyattn.integrations.flash_attn._functions import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from anyattn.integrations.flash_attn._kvcache import flash_attn_with_kvcache
from anyattn.integrations.flash_attn._registering import register

__version__ = "2.7.0"
"""The release whose interface this is, for code that chooses its arguments by it."""

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "register",
]
