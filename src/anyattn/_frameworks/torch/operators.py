"""`torch.ops.anyattn.attention` and its backward, on any device that has a back end."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn._call import training
from anyattn._call.inference import infer
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch.operands import DIFFERENTIABLE, SCHEMA, TENSORS, Operands
from anyattn._frameworks.torch.tensors import FLOATING_DTYPES


def _attention(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`(out, lse, stats)`. An operator cannot return None, so what is not asked for is empty."""
    operands = Operands(*arguments)
    lse = stats = None
    with torch.no_grad():
        if operands.keep_stats:
            out, lse, stats = training.forward(operands.as_call())
        elif operands.return_lse:
            out, lse = infer(operands.as_call(), operands.q)
        else:
            out = infer(operands.as_call(), operands.q)
    return out, _or_empty(lse, operands.q), _or_empty(stats, operands.q)


def _fake_attention(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Checks little, so that a bad call raises its usual error once the graph runs."""
    operands = Operands(*arguments)
    q = operands.q
    for name, tensor in zip(TENSORS, operands, strict=False):
        # One meta tensor sends a real call here, whose result would be uninitialised memory.
        if isinstance(tensor, Tensor) and tensor.is_meta and not q.is_meta:
            raise InputError(f"{name} is on device meta, which holds no values, and q is not")
    out_dtype = operands.out_dtype or (q.dtype if q.dtype in FLOATING_DTYPES else torch.float32)
    out = q.new_empty((*q.shape[:-1], operands.v.shape[-1]), dtype=out_dtype)
    rows = tuple(q.shape[:-1])
    if operands.layout == "bshd":
        rows = (*rows[:-2], *reversed(rows[-2:]))
    lse = stats = None
    if operands.return_lse or operands.keep_stats:
        lse = q.new_empty(rows, dtype=_sum_dtype(q))
    if operands.keep_stats:
        stats = q.new_empty((*rows, 2), dtype=_sum_dtype(q))
    return out, _or_empty(lse, q), _or_empty(stats, q)


def _sum_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _or_empty(result: Tensor | None, q: Tensor) -> Tensor:
    return q.new_empty(0, dtype=_sum_dtype(q)) if result is None else result


def _attention_backward(
    out: Tensor,
    stats: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    needed: list[bool],
    *arguments: Any,
) -> list[Tensor]:
    """The gradients of the `DIFFERENTIABLE` operands that `needed` marks."""
    operands, names = Operands(*arguments), _marked(needed)
    with torch.no_grad():
        gradients = training.backward(
            operands.as_call(),
            out=out,
            stats=stats,
            grad_out=grad_out,
            grad_lse=grad_lse,
            wanted=tuple(name for name in names if name not in ("q", "k", "v")),
        )
    return [gradients.pop(name).to(getattr(operands, name).dtype) for name in names]


def _fake_attention_backward(
    out: Tensor,
    stats: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    needed: list[bool],
    *arguments: Any,
) -> list[Tensor]:
    operands = Operands(*arguments)
    inputs = [getattr(operands, name) for name in _marked(needed)]
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _marked(needed: list[bool]) -> list[str]:
    return [name for name, is_needed in zip(DIFFERENTIABLE, needed, strict=True) if is_needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    operands, (out, _, stats) = Operands(*inputs), output
    # Autograd refuses to go back through a saved tensor that was changed in place.
    ctx.save_for_backward(out, stats, *inputs[: len(TENSORS)], *operands.tables)
    ctx.table_count, ctx.settings = len(operands.tables), inputs[len(TENSORS) + 1 :]
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> dict[str, Any]:
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "anyattn has no second derivatives, so its backward pass cannot run with "
            "create_graph=True"
        )
    out, stats, *saved = ctx.saved_tensors
    operands = Operands._make((*saved[: len(TENSORS)], saved[len(TENSORS) :], *ctx.settings))
    needed = list(ctx.needs_input_grad[: len(DIFFERENTIABLE)])
    if not operands.keep_stats or any(ctx.needs_input_grad[len(needed) : len(TENSORS)]):
        raise UnsupportedError(
            "this graph recorded anyattn without the gradients that are now asked for; "
            "trace it again with inputs that require them"
        )
    if grad_out is None:
        grad_out = out.new_zeros(()).expand_as(out)
    computed = iter(attention_backward(out, stats, grad_out, grad_lse, needed, *operands))
    return {name: next(computed) for name in _marked(needed)}


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
    gradients = _gradients(ctx, *upstream[:2]) | {"tables": [None] * ctx.table_count}
    return tuple(map(gradients.get, Operands._fields))


class EagerAttention(torch.autograd.Function):
    """The operator and its formula, less the 0.4 ms that `register_autograd` spends on each call.

    Tracers must not see this: they would record the forward pass without its formula.
    """

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Any:
        results = attention(*operands)
        _save(ctx, operands, results)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
        return tuple(map(_gradients(ctx, *upstream[:2]).get, Operands._fields))


attention = torch.library.custom_op(
    "anyattn::attention",
    _attention,
    mutates_args=(),
    schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
attention.register_fake(_fake_attention)
attention.register_autograd(_differentiate, setup_context=_save)

attention_backward = torch.library.custom_op(
    "anyattn::attention_backward",
    _attention_backward,
    mutates_args=(),
    schema=(
        "(Tensor out, Tensor stats, Tensor grad_out, Tensor? grad_lse, bool[] needed, "
        f"{SCHEMA}) -> Tensor[]"
    ),
)
attention_backward.register_fake(_fake_attention_backward)
