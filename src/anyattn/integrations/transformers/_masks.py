"""Turns transformers' description of a mask into anyattn's arguments."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import masking_utils

from anyattn.integrations.transformers._deferred_mask import DeferredMask, LazyValues
from anyattn.integrations.transformers._documents import with_model_documents
from anyattn.integrations.transformers._patterns import is_packed, recognise
from anyattn.integrations.transformers._visibility import EVERY_KEY, MaskFunction, Visibility

# A smaller mask's memory is not worth a warning.
_LARGE_SIDE = 1024


@torch.compiler.disable  # type: ignore[untyped-decorator]
def create_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int | torch.Tensor = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **others: Any,
) -> DeferredMask | None:
    """The mask for one forward pass, shared by its layers. It is None only where eager's is.

    The offsets are the positions in the whole sequence of the first query and the first key;
    `attention_mask` is True for each real token of that sequence.
    """
    # A static cache's offset is a tensor that it goes on to update in place.
    q_offset, kv_offset = int(q_offset), int(kv_offset)
    mask_function = with_model_documents(mask_function)
    visibility = recognise(mask_function, max(q_offset + q_length, kv_offset + kv_length))
    if kv_length > q_length and is_packed(mask_function):
        # A static cache's empty slots have no document. `attention_mask` hides them.
        mask_function = _up_to(q_length, mask_function)
        if visibility is not None and visibility.mask_mod is not None:
            visibility = visibility._replace(mask_mod=_up_to(q_length, visibility.mask_mod))
    build_boolean = partial(
        masking_utils.sdpa_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        local_size=local_size,
        allow_is_bidirectional_skip=allow_is_bidirectional_skip,
        device=device,
        **{**others, "allow_is_causal_skip": False},
    )
    boolean = None
    if (
        visibility is None
        or (attention_mask is not None and attention_mask.ndim != 2)
        # One row for all the layers is cheaper than a function for each to trace.
        or (visibility.mask_mod is not None and q_length == 1)
    ):
        boolean = build_boolean()
        if boolean is None:
            return None
        _warn_if_large(q_length, kv_length, "masks by a rule of its own")
        visibility = Visibility(boolean)
    else:
        first_position = q_offset - kv_offset
        keys_in_reach = first_position + q_length if visibility.causal else kv_length
        padding = _padding(attention_mask, batch_size, kv_length, kv_offset, keys_in_reach)
        if allow_is_bidirectional_skip and padding is None and visibility == EVERY_KEY:
            return None
        is_default = first_position == kv_length - q_length
        mask_mod = visibility.mask_mod
        if mask_mod is not None:
            mask_mod = masking_utils.add_offsets_to_mask_function(mask_mod, q_offset, kv_offset)
        visibility = visibility._replace(
            mask=padding, q_offset=None if is_default else first_position, mask_mod=mask_mod
        )

    def build_additive() -> torch.Tensor:
        # This runs inside an operator, where vmap fails. Recognised functions need none.
        keep = boolean
        if keep is None:
            _warn_if_large(q_length, kv_length, "reads its mask's values")
            keep = build_boolean(allow_is_bidirectional_skip=False, use_vmap=False)
        assert keep is not None
        return torch.where(keep, keep.new_zeros((), dtype=dtype), torch.finfo(dtype).min)

    sizes, rows = (batch_size, 1, q_length, kv_length), range(q_length)
    return DeferredMask(visibility, LazyValues(build_additive), sizes, rows, dtype, device)


def _up_to(keys: int, function: MaskFunction) -> MaskFunction:
    return lambda b, h, q_idx, kv_idx: function(b, h, q_idx, kv_idx.clamp(max=keys - 1))


def _warn_if_large(queries: int, keys: int, habit: str) -> None:
    if min(queries, keys) >= _LARGE_SIDE:
        warnings.warn(
            f"this model {habit}, so even on anyattn its mask takes queries x keys memory",
            stacklevel=1,
        )


def _padding(
    real_tokens: torch.Tensor | None, batch: int, keys: int, first_key: int, keys_in_reach: int
) -> torch.Tensor | None:
    """A `(B, 1, 1, Sk)` mask, or None if it would hide nothing that a query can reach."""
    if real_tokens is None:
        return None
    keep = real_tokens[:batch, first_key : first_key + keys].bool()
    if keep.shape[1] < keys:
        # The slots that a static cache has yet to fill.
        keep = torch.nn.functional.pad(keep, (0, keys - keep.shape[1]))
    return None if keep[:, :keys_in_reach].all() else keep[:, None, None, :]
