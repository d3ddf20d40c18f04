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
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._expr.nodes import Function, table_name
from anyattn._expr.rewrite import shifted
from anyattn._frameworks.torch import private, uncompiled
from anyattn._frameworks.torch.operands import decode_functions
from anyattn._frameworks.torch.routing import with_learned_scale
from anyattn._frameworks.torch.tensors import NAMESPACE
from anyattn._problem.dropout import BlockSeed, dropout_of
from anyattn._problem.options import Arguments
from anyattn._problem.visibility import reach
from anyattn.distributed.arguments import ShardArguments, needs_gradient, sink_keys, within_limits
from anyattn.distributed.circulation import GradientRelay, Piece, circulate
from anyattn.distributed.ranks import Proposal, Ranks, agree
from anyattn.distributed.schedule import Band, Schedule, Span, check_order, schedule_for, spans_of
from anyattn.distributed.sight import Prover, sights_of_all

_OPTIONS = ("mask_mod", "score_mod", "dropout_p", "seed")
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
            mask_mod, score_mod, dropout_p, seed, layout and return_lse. Positions are those in the
            whole sequence, which the functions' tables cover on every rank.

    Returns:
        A tensor, or `(out, lse)`. If they need gradients, every rank must run the backward pass.
    """
    ranks = Ranks(group)
    given, (q_lengths, k_lengths, call_numbers, seeds) = agree(
        ranks, "ring_attention", lambda: _check((q, k, v), order, options)
    )
    ring = _plan(ranks, given, order, (q_lengths, k_lengths), seeds[0])
    q, k, v = map(given.as_bhsd, (given.q, given.k, given.v))
    if needs_gradient(scale := given.options.scale):
        q, held = with_learned_scale(q, scale)
        ring.options["scale"] = held.item()
    shared = (given.sinks, given.slopes, *given.tables)
    out, lse = _RingAttention.apply(ring, call_numbers[0], q, k, v, *shared)  # type: ignore[no-untyped-call]
    return given.result(out, lse)


def _check(
    tensors: tuple[torch.Tensor, ...], order: str, options: dict[str, Any]
) -> tuple[ShardArguments, Proposal]:
    check_order(order)
    if private.transforms() or private.in_forward_mode():
        raise UnsupportedError(
            "ring_attention has no forward mode, and cannot run under torch.vmap or torch.func"
        )
    given = ShardArguments("ring_attention", tensors, options, _OPTIONS)
    problem = given.problem
    for name, form in zip("qkv", (problem.q, problem.k, problem.v), strict=True):
        if form.dtype not in FLOATING:
            raise UnsupportedError(
                f"ring_attention does not support quantised storage on any back end, "
                f"and {name} is {form.dtype}"
            )
    if needs_gradient(given.options.softcap):
        raise UnsupportedError("softcap has no gradient; detach it")
    dropout = dropout_of(given.inputs)
    learned = (*tensors, given.sinks, given.slopes, given.options.scale, *given.tables)
    terms = given.terms() | {
        "order": order,
        "dropout_p": given.inputs.dropout_p,
        # Where no seed is given, each rank draws one, and all use the first rank's.
        "seed": dropout.seed if dropout and given.options.seed is not None else None,
        "score_mod and mask_mod": given.functions,
        "the shapes of the functions' tables": [tuple(table.shape) for table in given.tables],
        "whether gradients are needed": any(map(needs_gradient, learned)),
    }
    numbers = (problem.queries, problem.keys, next(_call_numbers), dropout.seed if dropout else 0)
    return given, Proposal(terms, numbers)


def _plan(
    ranks: Ranks,
    given: ShardArguments,
    order: str,
    lengths: tuple[tuple[int, ...], tuple[int, ...]],
    seed: int,
) -> Ring:
    problem, (q_lengths, k_lengths) = given.problem, lengths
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
        "dropout_p": given.inputs.dropout_p,
        "return_lse": True,
        "out_dtype": given.part_dtype,
    }
    sights = None
    if mask_mod := given.inputs.mask_mod:
        queries, keys = (spans_of(it, order) for it in lengths)
        sights = sights_of_all(ranks, Prover(mask_mod, problem.heads, offsets), queries, keys, band)
    schedule = schedule_for(q_lengths, k_lengths, order, band, sights)
    forms = (given.sum_dtype, given.heads_last)
    return Ring(ranks, schedule, options, offsets, given.functions, seed, *forms)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, ring: Ring, call_number: int, *tensors: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v, sinks, slopes, *tables = tensors
        out, lse, softmax = ring.forward(ring.whole_call(q, slopes, tables), k, v, sinks)
        out = out.to(q.dtype)
        context.save_for_backward(out, *softmax, *tensors)
        context.ring, context.call_number = ring, call_number
        return out, lse

    @staticmethod
    def backward(
        context: Any, grad_out: torch.Tensor, grad_lse: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        ring: Ring = context.ring
        # Under checkpointing this runs the forward pass again, so it comes before our messages.
        out, *saved = context.saved_tensors
        softmax, (q, k, v, sinks, slopes, *tables) = Softmax(*saved[:3]), saved[3:]
        agree(ring.ranks, "ring_attention's backward pass", lambda: _check_backward(context))
        tables_by_name = {table_name("score_mod", slot): it for slot, it in enumerate(tables)}
        inputs = {"q": q, "k": k, "v": v, "sinks": sinks, "alibi_slopes": slopes} | tables_by_name
        needed = [*itertools.compress(inputs, context.needs_input_grad[2:])]
        summed = {name: inputs[name] for name in (*"qkv", *needed) if name != "sinks"}
        call = ring.whole_call(q, slopes, tables)
        gradients = ring.backward(call, summed, out, softmax, (grad_out, grad_lse))
        if softmax.sink_share is not None and "sinks" in needed:
            delta = (grad_out.to(ring.sum_dtype) * out).sum(3) - grad_lse
            gradients["sinks"] = -(softmax.sink_share * delta).sum(2).sum_to_size(sinks.shape)
        # Autograd rounds each gradient to its input's dtype.
        return None, None, *map(gradients.get, inputs)


def _check_backward(context: Any) -> tuple[None, Proposal]:
    if torch.is_grad_enabled():
        raise UnsupportedError("ring_attention has no second derivative; leave out create_graph")
    # Two layers with equal shapes would otherwise swap their gradients in silence.
    return None, Proposal({"which call to differentiate": f"number {context.call_number}"})


def _check_faults(faults: list[InputError]) -> tuple[None, Proposal]:
    if faults:
        raise faults[0]
    return None, Proposal({})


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
    functions: str
    seed: int
    sum_dtype: torch.dtype
    heads_last: bool

    def whole_call(self, q: torch.Tensor, slopes: Any, tables: list[torch.Tensor]) -> Arguments:
        """What each block's call is cut from. It has no keys yet."""
        functions: dict[str, Any] = decode_functions(self.functions, tables)
        return Arguments(q, None, None, alibi_slopes=slopes, **self.options, **functions)

    def forward(
        self, call: Arguments, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor, Softmax]:
        q, faults = call.q, []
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
            try:
                out, lse, stats = training.forward(self._block(call, queries, keys))
            except InputError as error:  # An index out of range. The others still await our keys.
                faults.append(error)
                return
            trails = lse[..., None] < whole.row_max[:, :, rows]
            leading_stats[:, :, rows] = torch.where(trails, leading_stats[:, :, rows], stats)
            add(Partial(out, lse[..., None]), rows)

        def compute(step: int, pieces: list[Piece]) -> None:
            for piece in pieces:
                for queries, keys in self.schedule.blocks(self.ranks.rank, piece.span):
                    attend(queries, piece.cut(keys))

        circulate(self.ranks, self.schedule, k, v, compute)
        if faults or any(it and it.tables for it in (call.score_mod, call.mask_mod)):
            agree(self.ranks, "ring_attention", lambda: _check_faults(faults))
        leading_lse, sink_share = whole.row_max.clone(), None
        if sinks is not None:
            add(sink := sink_keys(sinks, sums), slice(None))
            sink_share = whole.share(NAMESPACE, sink.row_max)[..., 0]
        softmax = Softmax(leading_stats, whole.share(NAMESPACE, leading_lse)[..., 0], sink_share)
        return sums, whole.lse(NAMESPACE).squeeze(3).clone(), softmax

    def backward(
        self,
        call: Arguments,
        inputs: dict[str, torch.Tensor],
        out: torch.Tensor,
        softmax: Softmax,
        upstream: tuple[torch.Tensor, torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        """The gradients of `inputs`. Of any but q, k and v, they are this rank's share."""
        totals = {name: self._zeros_like(tensor) for name, tensor in inputs.items()}
        grad_q, grad_k, grad_v, *_ = totals.values()
        shared = [*totals][3:]
        grad_out = (upstream[0] * softmax.leading_share[..., None]).to(call.out_dtype)
        grad_lse = upstream[1] * softmax.leading_share
        relay = GradientRelay(self.ranks, self.schedule, grad_k, grad_v)

        def differentiate(queries: Span, keys: Piece, share: Piece) -> None:
            rows = queries.held
            gradients = training.backward(
                self._block(call, queries, keys),
                out=out[:, :, rows],
                stats=softmax.leading_stats[:, :, rows].contiguous(),
                grad_out=grad_out[:, :, rows],
                grad_lse=grad_lse[:, :, rows].contiguous(),
                wanted=shared,
            )
            for name in shared:
                totals[name].add_(gradients[name].to(totals[name].device))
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

        circulate(self.ranks, self.schedule, inputs["k"], inputs["v"], compute)
        relay.wait()
        return totals

    def _block(self, call: Arguments, queries: Span, keys: Piece) -> Arguments:
        """Its rows and keys count from 0, but its functions and dropout see their true numbers."""
        row, key = queries.start, keys.span.start

        def placed(function: Function | None) -> Function | None:
            return function and shifted(function, {"q": row, "kv": key, "offset": key - row})

        return call._replace(
            q=call.q[:, :, queries.held],
            k=keys.k,
            v=keys.v,
            q_offset=[within_limits(offset + row - key) for offset in self.q_offsets],
            score_mod=placed(call.score_mod),
            mask_mod=placed(call.mask_mod),
            seed=BlockSeed(self.seed, row, key) if call.dropout_p else None,
        )

    def _zeros_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_zeros(tensor.shape, dtype=self.sum_dtype)
