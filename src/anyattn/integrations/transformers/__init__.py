"""Runs the attention of Hugging Face transformers models on anyattn."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anyattn.integrations.transformers._cache import Cache
else:

    def __getattr__(name):
        """`Cache` derives from a class of transformers, which is slow to import."""
        if name != "Cache":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        register()
        from anyattn.integrations.transformers._cache import Cache

        return Cache


__all__ = ["Cache", "register"]


def register() -> None:
    """Makes `attn_implementation="anyattn"` available to every model. Safe to call again."""
    try:
        # transformers imports without PyTorch, and would only fail later.
        import torch  # noqa: F401
        from transformers import AttentionInterface, AttentionMaskInterface

        from anyattn.integrations.transformers._batching import PAGED_NAME, watch_batching
        from anyattn.integrations.transformers._cache import watch_generation
        from anyattn.integrations.transformers._documents import watch_masks
        from anyattn.integrations.transformers._forward import attention_forward, paged_forward
        from anyattn.integrations.transformers._masks import create_mask
        from anyattn.integrations.transformers._own_attention import watch_models
        from anyattn.integrations.transformers._visibility import NAME
    except ImportError as error:
        raise ImportError(
            f"this integration needs PyTorch and transformers 4.57 or later ({error}); "
            'install them with: pip install "anyattn[transformers]"'
        ) from error

    # Given no mask function under the same name, transformers drops padding and causality.
    AttentionMaskInterface.register(NAME, create_mask)
    AttentionInterface.register(NAME, attention_forward)
    AttentionInterface.register(PAGED_NAME, paged_forward)
    watch_models()
    watch_masks()
    watch_generation()
    watch_batching()
