"""Cuts a sequence into the ranks' shards, and joins them again."""

from __future__ import annotations

import torch
from torch.distributed import ProcessGroup

from anyattn._core.checks import whole_number
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch import uncompiled
from anyattn._frameworks.torch.tensors import check_tensor
from anyattn.distributed.arguments import needs_gradient
from anyattn.distributed.ranks import Proposal, Ranks, agree
from anyattn.distributed.schedule import check_order, even_lengths, spans_of


def shard(
    tensor: torch.Tensor, dim: int, *, group: ProcessGroup | None = None, order: str = "contiguous"
) -> torch.Tensor:
    """A copy of this rank's tokens, which lie along `dim`. Nothing is sent.

    Shards differ in length by at most one token. Gradients flow back into `tensor`.
    """
    ranks = Ranks(group)
    dim = _checked_axis(tensor, dim, order)
    spans = spans_of(even_lengths(tensor.shape[dim], ranks.size), order)[ranks.rank]
    parts = [tensor.narrow(dim, span.start, span.length) for span in spans]
    return torch.cat(parts or [tensor.narrow(dim, 0, 0)], dim)


@uncompiled
def gather(
    tensor: torch.Tensor, dim: int, *, group: ProcessGroup | None = None, order: str = "contiguous"
) -> torch.Tensor:
    """The whole sequence, from shards of any lengths along `dim`. Every rank must call it."""
    ranks = Ranks(group)
    dim, (lengths,) = agree(ranks, "gather", lambda: _check_gather(tensor, dim, order))
    padded = tensor.new_zeros((*tensor.shape[:dim], max(lengths), *tensor.shape[dim + 1 :]))
    padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    parts = {
        span.start: part.narrow(dim, span.held_at, span.length)
        for part, spans in zip(ranks.all_gather(padded), spans_of(lengths, order), strict=True)
        for span in spans
    }
    return torch.cat([parts[start] for start in sorted(parts)] or [padded], dim)


def _check_gather(tensor: torch.Tensor, dim: int, order: str) -> tuple[int, Proposal]:
    dim = _checked_axis(tensor, dim, order)
    if needs_gradient(tensor):
        raise UnsupportedError(
            "tensor requires gradients, which gather does not give; "
            "detach it, and compute the loss on each rank's shard"
        )
    terms = {
        "dim": dim,
        "the other axes": (*tensor.shape[:dim], *tensor.shape[dim + 1 :]),
        "the dtype": tensor.dtype,
        "the kind of device": tensor.device.type,
        "order": order,
    }
    return dim, Proposal(terms, (tensor.shape[dim],))


def _checked_axis(tensor: torch.Tensor, dim: int, order: str) -> int:
    check_tensor("tensor", tensor)
    check_order(order)
    if not tensor.ndim:
        raise InputError("tensor must have an axis of tokens, got shape ()")
    return whole_number("dim", dim, -tensor.ndim, tensor.ndim - 1) % tensor.ndim
