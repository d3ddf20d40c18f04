"""The public calls."""

from anyattn._api.calls import attention, explain, paged_attention, prepare, varlen_attention

__all__ = ["attention", "explain", "paged_attention", "prepare", "varlen_attention"]
