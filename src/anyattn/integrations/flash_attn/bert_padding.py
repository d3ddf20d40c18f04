"""Packs a padded batch for the `varlen` functions, and pads their result again."""

from __future__ import annotations

import torch
from torch import Tensor

from anyattn._core.errors import InputError

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens of `(batch, seqlen, ...)` that either `(batch, seqlen)` mask marks.

    Returns:
        The tokens, their indices in the flattened batch, `cu_seqlens`, the longest length, and
        the number of tokens that `attention_mask` alone marks in each sequence.
    """
    if attention_mask.shape != hidden_states.shape[:2]:
        raise InputError(
            f"attention_mask must be (batch, seqlen) = {tuple(hidden_states.shape[:2])}, "
            f"got shape {tuple(attention_mask.shape)}"
        )
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    lengths = kept.sum(1)
    indices = kept.flatten().nonzero()[:, 0]
    return (
        index_first_axis(hidden_states.flatten(0, 1), indices),
        indices,
        torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
        max(lengths.tolist(), default=0),
        used.sum(1, dtype=torch.int32),
    )


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put_((indices,), hidden_states).view(batch, seqlen, *padded.shape[1:])
