"""FlashAttention 2's Python interface, on any device that anyattn serves."""

import sys as _sys

from anyattn._core.errors import UnsupportedError as _UnsupportedError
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


def register() -> None:
    """Makes `import flash_attn` give this module for the rest of the process."""
    ours = _sys.modules[__name__]
    if _sys.modules.get("flash_attn") not in (None, ours):
        raise _UnsupportedError(
            "another flash_attn is imported already, and its users would keep it; "
            "call register() before anything imports flash_attn"
        )
    _sys.modules["flash_attn"] = _sys.modules["flash_attn.flash_attn_interface"] = ours
    _sys.modules["flash_attn.bert_padding"] = bert_padding
    vars(ours)["flash_attn_interface"] = ours
