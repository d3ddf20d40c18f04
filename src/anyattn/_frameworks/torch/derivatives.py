"""A call under `torch.func` or forward mode, and the derivatives of any call's gradients.

Both kinds of pass are `autograd.Function`s whose rules only start other passes, so transforms
nest to any depth.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyattn._call import tangents
from anyattn._core.errors import UnsupportedError
from anyattn._frameworks.torch import batching, blockwise, operators, private, without_dynamo
from anyattn._frameworks.torch.batching import Results
from anyattn._frameworks.torch.operands import Operands, decode, differentiable
from anyattn._frameworks.torch.passes import KNOWN, SAVED, UPSTREAM, Named, Pass, base_of
from anyattn._frameworks.torch.subclasses import is_fake
from anyattn._frameworks.torch.tensors import (
    FLOATING_DTYPES,
    may_skip_operator,
    records_gradients,
    tangent_of,
)
from anyattn._problem.options import DIFFERENTIABLE


def attend(operands: Operands) -> Results:
    """`(out, lse, stats)`, with None for what was not needed."""
    work, given = Pass.of(operands, ("out", "lse", "stats", *KNOWN))
    # Autograd asks for the tangents only after the results. Seen now, both come from one kernel.
    found = {name: it for name, x in given.items() if (it := tangent_of(x)) is not None}
    is_batched = any(map(private.is_batched_gradient, found.values()))
    if found and not is_batched and _is_fused(work, given["q"], found):
        work, directions = work.along(found)
        given |= directions
    return _run(_Forward, work, given)[:3]


def gradients(operands: Operands, wanted: Sequence[str], residuals: Sequence[Any]) -> Named:
    """Those of an ordinary call, for a backward pass that is itself differentiated or mapped."""
    work, given = Pass.of(operands, wanted)
    return _backward(work, given, residuals[:2], residuals[2:])


def _backward(work: Pass, given: Named, saved: Sequence[Any], upstream: Sequence[Any]) -> Named:
    extra = {name: x for name, x in zip(UPSTREAM, upstream, strict=True) if x is not None}
    if not (extra and work.wanted):
        return {}
    if saved[1] is not None:
        extra |= {name: x.detach() for name, x in zip(SAVED, saved, strict=True)}
    return _by_name(work, given | extra)


@without_dynamo  # It passes over a transform, but not what runs below it.
def _run(function: Any, work: Pass, given: Named) -> Results:
    if function is _Derivative and any(map(private.is_batched_gradient, given.values())):
        return private.under_vmap(
            lambda *values: _run(function, work, dict(zip(given, values, strict=True))),
            *given.values(),
        )
    # A transform hides from those inside it which tensors need gradients, so each level looks.
    if records_gradients(given.values()):
        work = replace(work, settings=work.settings | {"keep_stats": True})
    results: Results = function.apply(replace(work, names=tuple(given)), *given.values())
    return results


def _by_name(work: Pass, given: Named) -> Named:
    results = zip(work.wanted, _run(_Derivative, work, given), strict=True)
    return {name: x for name, x in results if x is not None}


def _is_fused(work: Pass, q: Tensor, names: Collection[str]) -> bool:
    return tangents.is_fused(names, work.settings.get("backend"), str(q.device))


def _has_values(q: Tensor) -> bool:
    return not (q.is_meta or is_fake(q))


def _check_differentiable(work: Pass, names: Collection[str]) -> None:
    for name in names:
        if base_of(name) not in (*DIFFERENTIABLE, *work.tables, "out", "lse"):
            raise UnsupportedError(
                f"{name} is being differentiated, and only {', '.join(DIFFERENTIABLE)}, scale and "
                "what score_mod captures have derivatives; detach it"
            )


def _check_not_traced() -> None:
    if private.fx_is_tracing():
        raise UnsupportedError(
            "make_fx and torch.export cannot record anyattn's forward mode or second derivatives; "
            "compute them outside the traced function"
        )


class _Function(torch.autograd.Function):
    @classmethod
    def vmap(cls, info: Any, axes: Any, work: Pass, *values: Tensor) -> Any:
        def run(part: Pass, given: Named) -> Results:
            return _run(cls, part, given)

        results = batching.mapped(run, work, work.named(values), axes[1:], info.batch_size)
        return results, tuple(None if it is None else 0 for it in results)


class _Forward(_Function):
    """Gives None for what it has not computed. Its step, if any, is for the `KNOWN` tangents."""

    @staticmethod
    def forward(work: Pass, *values: Tensor) -> Results:
        given = work.named(values)
        operands = work.operands(given)
        if work.steps and _has_values(given["q"]):
            _check_not_traced()
            directions = {name: given[it] for name, it in work.steps[0].items()}
            with torch.no_grad():
                return tangents.jvp(decode(operands), directions)
        keeps_stats = operands.get("keep_stats", False) and _may_train(operands)
        operands["keep_stats"] = keeps_stats
        out, lse, stats = operators.forward(operands, is_direct=may_skip_operator(values))
        has_lse = keeps_stats or operands.get("return_lse")
        return out, lse if has_lse else None, stats if keeps_stats else None, None, None

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        (ctx.work, *values), (out, lse, stats, *known) = inputs, output
        ctx.has_lse = lse is not None
        ctx.save_for_backward(*values, out, stats)
        ctx.save_for_forward(*values, *known)
        ctx.mark_non_differentiable(*(x for x in (stats, *known) if x is not None))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Results:
        work, (*values, out, stats) = ctx.work, ctx.saved_tensors
        given = _operands_in(work.named(values))
        needs = dict(zip(work.names, ctx.needs_input_grad[1:], strict=True))
        wanted = tuple(name for name in given if needs[name])
        _check_differentiable(work, wanted)
        found = _backward(replace(work, steps=(), wanted=wanted), given, (out, stats), upstream[:2])
        return None, *map(found.get, work.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *moves: Tensor | None) -> Results:
        work, (*values, known_out, known_lse) = ctx.work, ctx.saved_tensors
        given, directions = work.named(values), _operands_in(work.named(moves))
        _check_differentiable(work, directions)
        seen = {name: id(given[it]) for step in work.steps for name, it in step.items()}
        given = _operands_in(given)
        # Another level of forward mode has other tangents.
        if known_out is not None and seen == {name: id(x) for name, x in directions.items()}:
            given |= dict(zip(KNOWN, (known_out, known_lse), strict=True))
        work, directions = replace(work, steps=(), wanted=UPSTREAM).along(directions)
        out, lse = _run(_Derivative, work, given | directions)
        return out, lse if ctx.has_lse else None, None, None, None


def _operands_in(given: Named) -> Named:
    return {name: x for name, x in given.items() if name == base_of(name)}


def _may_train(operands: Operands) -> bool:
    """If not, the call may still be a constant of what is differentiated."""
    is_floating = all(operands[name].dtype in FLOATING_DTYPES for name in "qkv")
    return is_floating and not operands.keys() & {"block_table", "kv_indices"}


class _Derivative(_Function):
    @staticmethod
    def forward(work: Pass, *values: Tensor) -> Results:
        given = work.named(values)
        with torch.no_grad():
            results = _compute(work, given)
        return tuple(
            _like_its_tensor(work, given, *it) for it in zip(work.wanted, results, strict=True)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        ctx.work, *values = inputs
        values = [None if n in (*SAVED, *KNOWN) else x for n, x in ctx.work.named(values).items()]
        ctx.save_for_backward(*values)
        ctx.save_for_forward(*values)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Results:
        work = ctx.work
        given, needs = work.named(ctx.saved_tensors), ctx.needs_input_grad[1:]
        wanted = tuple(n for n, need in zip(work.names, needs, strict=True) if need and n in given)
        weights = {name: x for name, x in zip(work.wanted, upstream, strict=True) if x is not None}
        _check_differentiable(work, wanted)
        if given.keys() & UPSTREAM:  # Else it is a tangent, and these take the place of `g`.
            work, weights = work.along(weights)
        found = (
            _by_name(replace(work, wanted=wanted), given | weights) if weights and wanted else {}
        )
        return None, *map(found.get, ctx.work.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *moves: Tensor | None) -> Results:
        given = ctx.work.named(ctx.saved_tensors)
        directions = {name: x for name, x in ctx.work.named(moves).items() if name in given}
        _check_differentiable(ctx.work, directions)
        work, directions = ctx.work.along(directions)
        return _run(_Derivative, work, given | directions)


def _compute(work: Pass, given: Named) -> Sequence[Tensor | None]:
    operands, q = work.operands(given), given["q"]
    if KNOWN[0] in given:
        return [given[name].detach() for name in KNOWN]
    if not work.steps:
        return [*map(_first_order(work, operands, given).get, work.wanted)]
    _check_not_traced()
    if not _has_values(q):
        return [q.new_empty(work.shape_of(name, given)) for name in work.wanted]
    step, *later = work.steps
    if not (later or given.keys() & UPSTREAM) and _is_fused(work, q, step):
        return tangents.jvp(decode(operands), {name: given[it] for name, it in step.items()})[3:]
    return blockwise.run(work, given)


def _first_order(work: Pass, operands: Operands, given: Named) -> Named:
    (out, stats), is_direct = map(given.get, SAVED), may_skip_operator(given.values())
    if out is None:
        out, _, stats = operators.forward(operands | {"keep_stats": True}, is_direct=is_direct)
    grad_out, grad_lse = map(given.get, UPSTREAM)
    if grad_out is None:
        grad_out = out.new_zeros(()).expand_as(out)
    needed = [name in work.wanted for name in differentiable(operands)]
    return operators.first_order(
        operands, needed, (out, stats, grad_out, grad_lse), is_direct=is_direct
    )


def _like_its_tensor(work: Pass, given: Named, name: str, result: Tensor | None) -> Tensor:
    """A mask's table has no gradient, and so gets zeros."""
    q = given["q"]
    if name in given:
        like = given[name]
        return torch.zeros_like(like) if result is None else result.to(like.device, like.dtype)
    assert result is not None
    if base_of(name) == "lse":
        return result.to(torch.promote_types(q.dtype, torch.float32))
    return result.to(work.settings.get("out_dtype", q.dtype))
