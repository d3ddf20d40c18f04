"""Computes a derivative that no kernel has, by autograd on one block of queries at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyattn._call import dense_block
from anyattn._call.dense_block import AXES, DenseBlock, Positions, with_four_axes
from anyattn._call.preparing import Call, prepare_call
from anyattn._frameworks.torch.operands import decode
from anyattn._frameworks.torch.passes import UPSTREAM, Named, Pass, base_of
from anyattn._frameworks.torch.tensors import NAMESPACE, own_dtype
from anyattn._problem import sequences
from anyattn._problem.dropout import dropout_of
from anyattn._problem.options import FUNCTIONS
from anyattn._problem.visibility import reach

ROWS = 128
# A second derivative holds some twenty arrays of a block's scores. A GPU wants few, large steps.
SCORES_ON_HOST, SCORES_ON_DEVICE = 1 << 18, 1 << 24


class _Block(NamedTuple):
    entries: slice
    heads: slice
    kv_heads: slice
    rows: slice
    keys: slice
    """Like `rows`, counted from the sequence's start."""


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gives_scores: bool, visible: Tensor, a: Tensor, b: Tensor) -> Any:
        ctx.gives_scores = gives_scores
        ctx.save_for_backward(visible, a, b)
        # What is hidden meets only zeros, so it matters only if it is not finite.
        if a.is_cpu and (plain := a @ (b.mT if gives_scores else b)).sum().isfinite():
            return plain
        return dense_block.masked_product(torch, gives_scores, visible, a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (visible, a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad[2:]
        by = partial(dense_block.gradient_of_product, _Product.apply, ctx.gives_scores, visible)
        return None, None, by(grad, b=b) if needs_a else None, by(grad, a=a) if needs_b else None


def run(work: Pass, tensors: Named) -> list[Tensor]:
    """The pass's results, in the type of the sums."""
    arguments = decode(work.operands(tensors))._replace(return_lse=True, validate=True)
    call, q = prepare_call(arguments, training=True), tensors["q"]
    dtype, layout = own_dtype(call.problem.sum_dtype), str(arguments.layout)
    totals = {name: q.new_zeros(work.shape_of(name, tensors), dtype=dtype) for name in work.wanted}
    # A tangent is a gradient by these, whose values do not matter.
    tensors = {name: totals[name].clone() for name in UPSTREAM if name in totals} | tensors
    arrays = {
        name: x.detach().to(q.device)
        for name, x in tensors.items()
        if base_of(name) in (*AXES, *work.tables)
    }

    def cut(name: str, tensor: Tensor, block: _Block) -> Tensor:
        if (base := base_of(name)) not in AXES:
            return tensor
        view: Tensor = with_four_axes(base, tensor, q.dim(), layout)
        cuts = zip(_cuts(call, block, AXES[base]), view.shape, strict=False)
        # An axis that is 1 long may be broadcast, so it stays unless nothing is wanted of it.
        return view[tuple(slice(it.stop - it.start) if n == 1 else it for it, n in cuts)]

    with _own_autograd(q.device):
        for block in _blocks(call):
            parts = {name: cut(name, x, block) for name, x in arrays.items()}
            for name, share in _differentiate(work, call, block, parts, dtype).items():
                cut(name, totals[name], block).add_(share)
    return [*totals.values()]


def _own_autograd(device: torch.device) -> ExitStack:
    """Free of the caller's autocast, and of hooks such as a checkpoint's."""
    stack = ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(torch.autocast(device.type, enabled=False))
    with suppress(RuntimeError):  # torch.func.grad allows no hooks, so then there are none.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
    return stack


def _blocks(call: Call) -> Iterator[_Block]:
    """Each has the keys that its rows can reach. Small sequences share a block, unless packed."""
    problem, inputs = call.problem, call.inputs
    queries, keys, offsets = (it.tolist() for it in _lengths(call))
    left, right = reach(problem)
    most = SCORES_ON_HOST if problem.q.device == "cpu" else SCORES_ON_DEVICE
    if 0 in problem.q.shape:
        return
    of_row = problem.group * max(1, *keys)
    rows = max(1, min(max(queries), ROWS))
    kv_heads = min(max(most // (rows * of_row), 1), problem.kv_heads)
    entries = max(most // (rows * of_row * problem.kv_heads), 1)
    if inputs.cu_seqlens_q is not None:
        entries = 1
    rows = max(rows, most // (of_row * kv_heads * min(entries, problem.batch)))
    for batch, heads in itertools.product(
        _runs(problem.batch, entries), _runs(problem.kv_heads, kv_heads)
    ):
        q_heads = slice(heads.start * problem.group, heads.stop * problem.group)
        for run in _runs(max(queries[batch]), rows):
            stop = max(min(run.stop + max(offsets[batch]) + right, max(keys[batch])), 0)
            start = min(max(run.start + min(offsets[batch]) - left, 0), stop)
            yield _Block(batch, q_heads, heads, run, slice(start, stop))


def _runs(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def _lengths(call: Call) -> list[np.ndarray[Any, Any]]:
    rules = (sequences.queries_of, sequences.keys_of, sequences.offsets_of)
    return [rule(call.problem, call.inputs) for rule in rules]


def _cuts(call: Call, block: _Block, axes: str) -> tuple[slice, ...]:
    inputs, entry = call.inputs, block.entries.start
    if axes == dense_block.BY_QUERY:
        rows = sequences.place_of(inputs.cu_seqlens_q, entry, block.rows)[1]
        return block.entries, block.heads, rows
    if axes == dense_block.BY_KEY:
        keys = sequences.place_of(inputs.cu_seqlens_k, entry, block.keys)[1]
        return block.entries, block.kv_heads, keys
    return block.entries, block.heads, block.rows, block.keys


def _differentiate(work: Pass, call: Call, block: _Block, parts: Named, dtype: Any) -> Named:
    """The block's share of each result that it has any in."""
    moved = {*work.wanted, *itertools.chain(*work.steps)}
    leaves = {
        name: x.to(torch.promote_types(x.dtype, dtype) if _keeps_width(name) else dtype)
        if x.is_floating_point()
        else x
        for name, x in parts.items()
    }
    leaves |= {name: leaves[name].detach().requires_grad_() for name in moved}

    def gradients(terms: list[Tensor], names: Any, *, is_last: bool = False) -> Named:
        if not (terms := [term.sum() for term in terms if term.requires_grad]):
            return {}
        wanted = [leaves[name] for name in names]
        found = torch.autograd.grad(terms, wanted, create_graph=not is_last, allow_unused=True)
        return {name: x for name, x in zip(names, found, strict=True) if x is not None}

    results = zip(UPSTREAM, _dense(work, call, block, leaves).attend(), strict=True)
    terms = [result * leaves[name] for name, result in results if name in leaves]
    for step in work.steps:
        terms = [x * leaves[step[name]] for name, x in gradients(terms, step).items()]
    return gradients(terms, work.wanted, is_last=True)


def _keeps_width(name: str) -> bool:
    """A table or a mask may hold float64 numbers that float32 lacks."""
    return base_of(name) in ("mask", "bias") or base_of(name) not in AXES


def _dense(work: Pass, call: Call, block: _Block, leaves: Named) -> DenseBlock:
    device, unread = leaves["q"].device, (leaves[name] for name in work.tables)
    given: dict[str, Any] = {name: x for name, x in leaves.items() if name in AXES}
    for name in FUNCTIONS:
        if function := getattr(call.inputs, name):
            given[name] = function._replace(tables=tuple(next(unread) for _ in function.tables))
    dropout = dropout_of(call.inputs)
    given["seed"] = dropout and torch.tensor(dropout.signed_seed, device=device)
    b, h, i, j = (
        torch.arange(run.start, run.stop, device=device)[(..., *(None,) * (3 - axis))]
        for axis, run in enumerate((block.entries, block.heads, block.rows, block.keys))
    )
    queries, keys, offset = (
        torch.tensor(it[block.entries], device=device).view_as(b) for it in _lengths(call)
    )
    positions = Positions(b, h, i, j, offset, queries, keys)
    return DenseBlock(NAMESPACE, _Product.apply, device, call.inputs._replace(**given), positions)
