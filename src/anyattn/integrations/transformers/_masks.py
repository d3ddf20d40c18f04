"""Turns transformers' description of a mask into causal, window and padding arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from transformers import masking_utils

from anyattn.integrations.transformers._deferred_mask import DeferredMask, LazyValues, Visibility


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
    visibility = _recognise(mask_function, local_size)
    if visibility is None or (attention_mask is not None and attention_mask.ndim != 2):
        boolean = build_boolean()
        if boolean is None:
            return None
        visibility = Visibility(boolean)
    else:
        first_position = q_offset - kv_offset
        keys_in_reach = first_position + q_length if visibility.causal else kv_length
        padding = _padding(attention_mask, batch_size, kv_length, kv_offset, keys_in_reach)
        if allow_is_bidirectional_skip and padding is None and visibility == Visibility():
            return None
        is_default = first_position == kv_length - q_length
        visibility = visibility._replace(
            mask=padding, q_offset=None if is_default else first_position
        )

    def build_additive() -> torch.Tensor:
        keep = build_boolean(allow_is_bidirectional_skip=False)
        assert keep is not None
        return torch.where(keep, keep.new_zeros((), dtype=dtype), torch.finfo(dtype).min)

    shape = (batch_size, 1, q_length, kv_length)
    return DeferredMask(visibility, LazyValues(build_additive), shape, dtype, device)


def _recognise(function: Callable[..., Any], local_size: int | None) -> Visibility | None:
    """The closed form of one of transformers' plain mask functions; None for any other."""
    if function is masking_utils.causal_mask_function:
        return Visibility(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Visibility()
    if local_size is None or local_size < 1:
        return None
    if _same_closure(function, masking_utils.sliding_window_causal_mask_function(local_size)):
        # This size counts the query's own position; the bidirectional one below does not.
        return Visibility(causal=True, window=(local_size - 1, None))
    both_ways = masking_utils.sliding_window_bidirectional_mask_function(local_size)
    if _same_closure(function, both_ways):
        return Visibility(window=(local_size, local_size))
    return None


def _same_closure(given: object, known: object) -> bool:
    """Whether two functions run the same code on the same captured values.

    Windows are made afresh for each pass, and `local_size` comes with chunks and overlays too.
    """
    if isinstance(given, FunctionType) and isinstance(known, FunctionType):
        return given.__code__ is known.__code__ and _same_closure(
            _captured(given), _captured(known)
        )
    if isinstance(given, tuple) and isinstance(known, tuple):
        return len(given) == len(known) and all(map(_same_closure, given, known))
    return isinstance(given, int) and given == known


def _captured(function: FunctionType) -> tuple[object, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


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
