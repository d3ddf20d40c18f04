"""Moves keys and values around the ring, and their gradients one step behind them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from anyattn.distributed.ranks import Message, Ranks, Transfer
from anyattn.distributed.schedule import Parcel, Schedule, Span


class Piece(NamedTuple):
    """Keys and values, or their gradients, as `(B, H, S, D)` tensors that hold `span`."""

    span: Span
    k: torch.Tensor
    v: torch.Tensor

    def cut(self, span: Span) -> Piece:
        held = span.held
        return Piece(span._replace(held_at=0), self.k[:, :, held], self.v[:, :, held])

    def add(self, other: Piece) -> None:
        self.k.add_(other.k)
        self.v.add_(other.v)


def circulate(
    ranks: Ranks,
    schedule: Schedule,
    k: torch.Tensor,
    v: torch.Tensor,
    compute: Callable[[int, list[Piece]], None],
) -> None:
    """Calls `compute(step, pieces)` while the next step's pieces arrive. Step 0 has our own."""
    rank = ranks.rank
    own = [Piece(span, k, v) for span in schedule.keys[rank]]
    held = [_packed(Piece(it.keys, k, v).cut(it.keys)) for it in schedule.parcels[rank]]
    for step in range(schedule.steps):
        travels_on = [parcel.hops > step for parcel in schedule.visiting(rank, step)]
        arriving = _buffers(schedule.visiting(rank, step + 1), k, v)
        transfer = ranks.start(
            _messages(rank + 1, [it for it, goes in zip(held, travels_on, strict=True) if goes]),
            _messages(rank - 1, arriving),
        )
        compute(step, held if step else own)
        transfer.wait()
        held = arriving


class GradientRelay:
    """Sums each parcel's gradient along its way. The last rank to see it sends the sum home."""

    def __init__(
        self, ranks: Ranks, schedule: Schedule, grad_k: torch.Tensor, grad_v: torch.Tensor
    ) -> None:
        self._ranks, self._schedule = ranks, schedule
        self._grad_k, self._grad_v = grad_k, grad_v
        self._transfer = Transfer([], [])
        self._sums_so_far: list[Piece] = []
        self._coming_home: list[tuple[Parcel, Piece]] = []

    def pass_on(self, step: int, shares: list[Piece]) -> None:
        """Takes this rank's share for each piece of a step, from step 1 on."""
        rank, schedule = self._ranks.rank, self._schedule
        self.wait()
        if step > 1:  # An owner keeps its own share, so the first hop has nothing to add to.
            for share, earlier in zip(shares, self._sums_so_far, strict=True):
                share.add(earlier)
        sends: list[Message] = []
        for parcel, share in zip(schedule.visiting(rank, step), shares, strict=True):
            sends += _messages(rank + 1 if parcel.hops > step else rank - step, [share])
        finished = [parcel for parcel in schedule.parcels[rank] if parcel.hops == step]
        totals = _buffers(finished, self._grad_k, self._grad_v)
        self._coming_home = list(zip(finished, totals, strict=True))
        self._sums_so_far = _buffers(schedule.visiting(rank, step + 1), self._grad_k, self._grad_v)
        receives = _messages(rank - 1, self._sums_so_far) + _messages(rank + step, totals)
        self._transfer = self._ranks.start(sends, receives)

    def wait(self) -> None:
        self._transfer.wait()
        for parcel, total in self._coming_home:
            Piece(parcel.keys, self._grad_k, self._grad_v).cut(parcel.keys).add(total)
        self._coming_home = []


def _packed(piece: Piece) -> Piece:
    return Piece(piece.span, piece.k.resolve_neg().contiguous(), piece.v.resolve_neg().contiguous())


def _buffers(parcels: Sequence[Parcel], k: torch.Tensor, v: torch.Tensor) -> list[Piece]:
    def empty(like: torch.Tensor, span: Span) -> torch.Tensor:
        return like.new_empty((*like.shape[:2], span.length, like.shape[3]))

    return [Piece(span._replace(held_at=0), empty(k, span), empty(v, span)) for span, _ in parcels]


def _messages(rank: int, pieces: Sequence[Piece]) -> list[Message]:
    return [(rank, tensor) for piece in pieces for tensor in (piece.k, piece.v)]
