"""`ring_attention`: its plan, its place in autograd, and one rank's two passes around the ring."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from anyattn._api.merging import Partial, merged
from anyattn._call import training
from anyattn._core.dtypes import FLOATING
from anyattn._core.errors import UnsupportedError
from anyattn._frameworks.torch import uncompiled
from anyattn._frameworks.torch.tensors import NAMESPACE
from anyattn._problem.options import Arguments
from anyattn._problem.visibility import reach
from anyattn.distributed.arguments import ShardArguments, needs_gradient, sink_keys, within_limits
from anyattn.distributed.circulation import GradientRelay, Piece, circulate
from anyattn.distributed.ranks import Proposal, Ranks, agree
from anyattn.distributed.schedule import Band, Schedule, Span, check_order, schedule_for

_call_numbers = itertools.count(1)


@uncompiled
def ring_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: ProcessGroup | None = None,
    order: str = "contiguous",
    **options: Any,
) -> Any:
    """This rank's rows of `attention` over the whole sequence. Every rank must call it.

    Args:
        q, k, v: This rank's shards. Their lengths may differ between ranks, and may be 0.
        group: The ranks that share the sequence. The default is all of them.
        order: "contiguous" if rank r holds the r-th slice, or "zigzag", which balances causal work.
        **options: `attention`'s scale, causal, window, q_offset, softcap, alibi_slopes, sinks,
            layout and return_lse. Positions are those in the whole sequence.

    Returns:
        A tensor, or `(out, lse)`. If they need gradients, every rank must run the backward pass.
    """
    ranks = Ranks(group)
    given, (q_lengths, k_lengths, call_numbers) = agree(
        ranks, "ring_attention", lambda: _check((q, k, v), order, options)
    )
    ring = _plan(ranks, given, order, q_lengths, k_lengths)
    tensors = map(given.as_bhsd, (given.q, given.k, given.v))
    out, lse = _RingAttention.apply(*tensors, given.sinks, ring, call_numbers[0])  # type: ignore[no-untyped-call]
    return given.result(out, lse)


def _check(
    tensors: tuple[torch.Tensor, ...], order: str, options: dict[str, Any]
) -> tuple[ShardArguments, Proposal]:
    check_order(order)
    given = ShardArguments("ring_attention", tensors, options)
    problem = given.problem
    for name, form in zip("qkv", (problem.q, problem.k, problem.v), strict=True):
        if form.dtype not in FLOATING:
            raise UnsupportedError(
                f"ring_attention does not support quantised storage on any back end, "
                f"and {name} is {form.dtype}"
            )
    if needs_gradient(given.slopes):
        raise UnsupportedError("ring_attention has no gradient for alibi_slopes; detach them")
    terms = given.terms() | {
        "order": order,
        "whether gradients are needed": any(map(needs_gradient, (*tensors, given.sinks))),
    }
    return given, Proposal(terms, (problem.queries, problem.keys, next(_call_numbers)))


def _plan(
    ranks: Ranks,
    given: ShardArguments,
    order: str,
    q_lengths: tuple[int, ...],
    k_lengths: tuple[int, ...],
) -> Ring:
    problem = given.problem
    offsets = [sum(k_lengths) - sum(q_lengths)] * problem.batch
    if given.q_offsets is not None:
        offsets = given.q_offsets.tolist()
    left, right = reach(problem)
    band = Band(min(offsets, default=0) - left, max(offsets, default=0) + right)
    options = {
        "scale": problem.scale,
        "causal": problem.causal,
        "window": problem.window,
        "softcap": given.inputs.softcap,
        "alibi_slopes": given.slopes,
        "return_lse": True,
        "out_dtype": problem.sum_dtype.name,
    }
    schedule = schedule_for(q_lengths, k_lengths, order, band)
    return Ring(ranks, schedule, options, offsets, given.sum_dtype, given.heads_last)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        ring: Ring,
        call_number: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse, softmax = ring.forward(q, k, v, sinks)
        out = out.to(q.dtype)
        context.save_for_backward(q, k, v, sinks, out, *softmax)
        context.ring, context.call_number = ring, call_number
        return out, lse

    @staticmethod
    def backward(
        context: Any, grad_out: torch.Tensor, grad_lse: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        ring: Ring = context.ring
        # Under checkpointing this runs the forward pass again, so it comes before our messages.
        q, k, v, sinks, out, *saved = context.saved_tensors
        softmax = Softmax(*saved)
        agree(ring.ranks, "ring_attention's backward pass", lambda: _check_backward(context))
        gradients = ring.backward((q, k, v), out, softmax, grad_out, grad_lse)
        grad_sinks = None
        if softmax.sink_share is not None and context.needs_input_grad[3]:
            delta = (grad_out.to(ring.sum_dtype) * out).sum(3) - grad_lse
            grad_sinks = -(softmax.sink_share * delta).sum(2).sum_to_size(sinks.shape)
        # Autograd rounds each gradient to its input's dtype.
        return *gradients, grad_sinks, None, None


def _check_backward(context: Any) -> tuple[None, Proposal]:
    if torch.is_grad_enabled():
        raise UnsupportedError("ring_attention has no second derivative; leave out create_graph")
    # Two layers with equal shapes would otherwise swap their gradients in silence.
    return None, Proposal({"which call to differentiate": f"number {context.call_number}"})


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
    """Works on `(B, H, S, D)` tensors."""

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
