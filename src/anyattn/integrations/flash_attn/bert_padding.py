"""Packs a padded batch for the `varlen` functions, and pads their result again."""

from __future__ import annotations

from types import SimpleNamespace

import torch
from torch import Tensor

from anyattn._core.errors import InputError

__all__ = [
    "IndexFirstAxis",
    "IndexFirstAxisResidual",
    "IndexPutFirstAxis",
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen rows, and the whole input for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Undoes `index_first_axis`, with zeros in the other rows."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


# FlashAttention's autograd functions, whose `apply` some programs call.
IndexFirstAxis = SimpleNamespace(apply=index_first_axis)
IndexFirstAxisResidual = SimpleNamespace(apply=index_first_axis_residual)
IndexPutFirstAxis = SimpleNamespace(apply=index_put_first_axis)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens of `(batch, seqlen, ...)` that either `(batch, seqlen)` mask marks.

    Returns:
        The tokens, their indices in the flattened batch, `cu_seqlens`, the longest length, and
        the number of tokens that `attention_mask` alone marks in each sequence.
    """
    _check_shape("attention_mask", attention_mask, hidden_states)
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input`'s first four results, for rows that each hold several sequences.

    A row of the `(batch, seqlen)` mask lists the lengths of its sequences, and then zeros.
    """
    lengths = attention_mask_in_length
    _check_shape("attention_mask_in_length", lengths, hidden_states)
    seqlen, ends = lengths.shape[1], lengths.sum(1, keepdim=True)
    if (lengths < 0).any() or (ends > seqlen).any():
        raise InputError(
            f"each row of attention_mask_in_length must hold lengths whose sum is at most {seqlen}"
        )
    kept = torch.arange(seqlen, device=lengths.device) < ends
    return _packed(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *padded.shape[1:])


def _check_shape(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.shape != hidden_states.shape[:2]:
        raise InputError(
            f"{name} must be (batch, seqlen) = {tuple(hidden_states.shape[:2])}, "
            f"got shape {tuple(mask.shape)}"
        )


def _packed(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    return (
        index_first_axis(states.flatten(0, 1), indices),
        indices,
        torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
        max(lengths.tolist(), default=0),
    )
