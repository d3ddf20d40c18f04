"""`ring_attention`, and its place in autograd."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.distributed import ProcessGroup

from anyattn._core.dtypes import FLOATING
from anyattn._core.errors import UnsupportedError
from anyattn._frameworks.torch import uncompiled
from anyattn._problem.visibility import reach
from anyattn.distributed.agreement import Proposal, agree
from anyattn.distributed.arguments import ShardArguments, needs_gradient
from anyattn.distributed.orders import check_order
from anyattn.distributed.passes import Ring, Softmax
from anyattn.distributed.ranks import Ranks
from anyattn.distributed.schedule import Band, schedule_for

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
    agreed = agree(ranks, "ring_attention", lambda: _check((q, k, v), order, options))
    given, (q_lengths, k_lengths, call_numbers) = agreed.checked, agreed.numbers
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
