"""One rank's forward and backward pass around the ring, on `(B, H, S, D)` tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from anyattn._api.merging import Partial, merged
from anyattn._call import training
from anyattn._frameworks.torch.tensors import NAMESPACE
from anyattn._problem.options import Arguments
from anyattn.distributed.arguments import sink_keys, within_limits
from anyattn.distributed.circulation import GradientRelay, Piece, circulate
from anyattn.distributed.orders import Span
from anyattn.distributed.ranks import Ranks
from anyattn.distributed.schedule import Schedule


class Softmax(NamedTuple):
    """All that the backward pass needs of the merged softmax, whatever the number of blocks.

    A row's leading block is the one with its highest lse. Under that block's statistics no weight
    of any block passes 1, and each is the true weight divided by `leading_share`.
    """

    leading_stats: torch.Tensor
    leading_share: torch.Tensor
    sink_share: torch.Tensor | None


@dataclass(frozen=True)
class Ring:
    ranks: Ranks
    schedule: Schedule
    options: dict[str, Any]
    """Those that every block has alike."""
    q_offsets: list[int]
    """Of the whole sequence, for each batch entry."""
    sum_dtype: torch.dtype
    heads_last: bool

    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, Softmax]:
        shape, in_memory = q.shape[:3], (0, 2, 1, 3) if self.heads_last else (0, 1, 2, 3)
        sums = torch.empty_permuted(
            (*shape, v.shape[3]), in_memory, dtype=self.sum_dtype, device=q.device
        ).zero_()
        whole = Partial(sums, sums.new_full((*shape, 1), -math.inf), sums.new_ones((*shape, 1)))
        leading_stats = sums.new_zeros((*shape, 2))

        def add(part: Partial, rows: slice) -> None:
            so_far = Partial(*(field[:, :, rows] for field in whole))
            joined = merged(NAMESPACE, [so_far, part], sums.dtype)
            for field, new in zip(so_far, joined, strict=True):
                field.copy_(new)

        def attend(queries: Span, keys: Piece) -> None:
            rows = queries.held
            out, lse, stats = training.forward(self._block(q, queries, keys))
            trails = lse[..., None] < whole.row_max[:, :, rows]
            leading_stats[:, :, rows] = torch.where(trails, leading_stats[:, :, rows], stats)
            add(Partial(out, lse[..., None]), rows)

        def compute(step: int, pieces: list[Piece]) -> None:
            for piece in pieces:
                for queries, keys in self.schedule.blocks(self.ranks.rank, piece.span):
                    attend(queries, piece.cut(keys))

        circulate(self.ranks, self.schedule, k, v, compute)
        leading_lse, sink_share = whole.row_max.clone(), None
        if sinks is not None:
            add(sink := sink_keys(sinks, sums), slice(None))
            sink_share = whole.share(NAMESPACE, sink.row_max)[..., 0]
        softmax = Softmax(leading_stats, whole.share(NAMESPACE, leading_lse)[..., 0], sink_share)
        return sums, whole.lse(NAMESPACE).squeeze(3).clone(), softmax

    def backward(
        self,
        inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        out: torch.Tensor,
        softmax: Softmax,
        grad_out: torch.Tensor,
        grad_lse: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        q, k, v = inputs
        grad_q, grad_k, grad_v = map(self._zeros_like, inputs)
        grad_out = grad_out * softmax.leading_share[..., None]
        grad_lse = grad_lse * softmax.leading_share
        relay = GradientRelay(self.ranks, self.schedule, grad_k, grad_v)

        def differentiate(queries: Span, keys: Piece, share: Piece) -> None:
            rows = queries.held
            gradients = training.backward(
                self._block(q, queries, keys),
                out=out[:, :, rows],
                stats=softmax.leading_stats[:, :, rows].contiguous(),
                grad_out=grad_out[:, :, rows],
                grad_lse=grad_lse[:, :, rows].contiguous(),
            )
            grad_q[:, :, rows].add_(gradients["q"])
            share.add(Piece(keys.span, gradients["k"], gradients["v"]))

        def compute(step: int, pieces: list[Piece]) -> None:
            shares = [
                Piece(it.span, self._zeros_like(it.k), self._zeros_like(it.v))
                if step
                else Piece(it.span, grad_k, grad_v)
                for it in pieces
            ]
            for piece, share in zip(pieces, shares, strict=True):
                for queries, keys in self.schedule.blocks(self.ranks.rank, piece.span):
                    differentiate(queries, piece.cut(keys), share.cut(keys))
            if step:
                relay.pass_on(step, shares)

        circulate(self.ranks, self.schedule, k, v, compute)
        relay.wait()
        return grad_q, grad_k, grad_v

    def _block(self, q: torch.Tensor, queries: Span, keys: Piece) -> Arguments:
        shift = queries.start - keys.span.start
        offsets = [within_limits(offset + shift) for offset in self.q_offsets]
        return Arguments(q[:, :, queries.held], keys.k, keys.v, q_offset=offsets, **self.options)

    def _zeros_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_zeros(tensor.shape, dtype=self.sum_dtype)
