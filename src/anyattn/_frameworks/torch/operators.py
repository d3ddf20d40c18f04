"""`torch.ops.anyattn.attention`, its backward, and their place in autograd."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from anyattn._call import training
from anyattn._call.inference import infer
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch import flops, private
from anyattn._frameworks.torch.operands import (
    NAMES,
    SCHEMA,
    TENSORS,
    Operands,
    decode,
    differentiable,
    flatten,
    given_in,
    unflatten,
)
from anyattn._frameworks.torch.subclasses import is_fake
from anyattn._frameworks.torch.tensors import FLOATING_DTYPES, described, may_skip_operator
from anyattn._problem.model import request_of
from anyattn._problem.options import DIFFERENTIABLE, Arguments
from anyattn._problem.shapes import lse_shape_of
from anyattn._problem.validate import validate

_TRAINING = {"keep_stats": True}


def _attention(*values: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`(out, lse, stats)`. An operator cannot return None, so what is not asked for is empty."""
    if private.awaits_tangents():  # PyTorch would take a custom operator's tangent for zero.
        raise UnsupportedError(
            "this graph recorded anyattn, and cannot take dual tensors; use torch.func.jvp"
        )
    operands = unflatten(values)
    with torch.no_grad():
        arguments = decode(operands)
        if operands["keep_stats"]:
            return training.forward(arguments._replace(return_lse=True))
        results = infer(arguments, arguments.q)
    out, lse = results if arguments.return_lse else (results, _sums(arguments.q, 0))
    return out, lse, _sums(arguments.q, 0)


def forward(operands: Operands, *, is_direct: bool) -> Any:
    """The operator's results. It is skipped if nothing waits to see it."""
    return (_attention if is_direct else attention)(*flatten(operands))


def _fake_attention(*values: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Checks little, so that a bad call raises its usual error once the graph runs."""
    operands = unflatten(values)
    q, keep_stats = operands["q"], operands["keep_stats"]
    arrays = {name: x for name, x in operands.items() if name in TENSORS}
    for name, tensor in (*arrays.items(), *(("a table", it) for it in operands["tables"])):
        # One meta tensor sends a real call here, whose result would be uninitialised memory.
        if tensor.is_meta and not q.is_meta:
            raise InputError(f"{name} is on device meta, which holds no values, and q is not")
    if q.is_meta and not is_fake(q):  # This call is the only one, so it checks the shapes.
        forms = {name: described(name, x) for name, x in arrays.items()}
        validate(request_of(decode(operands | forms | {"functions": "", "out_dtype": None})))
    dtype = operands.get("out_dtype", q.dtype if q.dtype in FLOATING_DTYPES else torch.float32)
    out = q.new_empty((*q.shape[:-1], operands["v"].shape[-1]), dtype=dtype)
    rows = lse_shape_of(q.shape, operands["layout"])
    lse = _sums(q, rows if operands["return_lse"] or keep_stats else 0)
    return out, lse, _sums(q, (*rows, 2) if keep_stats else 0)


def _sums(q: Tensor, shape: Any) -> Tensor:
    return q.new_empty(shape, dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)


def _attention_backward(*values: Any) -> list[Tensor]:
    """The gradients of the `differentiable` operands that `needed` marks."""
    *residuals, needed = values[:5]
    operands = unflatten(values[5:])
    with torch.no_grad():
        gradients = _run_backward(operands, needed, *residuals)
    return [
        gradients.pop(name).to(x.device, x.dtype) for name, x in _marked(operands, needed).items()
    ]


def _fake_attention_backward(*values: Any) -> list[Tensor]:
    operands = unflatten(values[5:])
    return [x.new_empty(x.shape) for x in _marked(operands, values[4]).values()]


def _run_backward(operands: Operands, needed: Sequence[bool], *residuals: Any) -> dict[str, Any]:
    out, stats, grad_out, grad_lse = residuals
    wanted = [*compress(differentiable(operands), (0, 0, 0, *needed[3:]))]  # q, k and v get theirs.
    return training.backward(
        decode(operands), out=out, stats=stats, grad_out=grad_out, grad_lse=grad_lse, wanted=wanted
    )


def _marked(operands: Operands, needed: Sequence[bool]) -> dict[str, Tensor]:
    return dict(compress(differentiable(operands).items(), needed))


def _save(ctx: Any, operands: Operands, out: Tensor, stats: Tensor, *, is_direct: bool) -> None:
    """Autograd refuses to go back through a saved tensor that was changed in place."""
    tensors: Operands = {}
    settings: Operands = {}
    for name, value in operands.items():
        (tensors if name in TENSORS else settings)[name] = value
    ctx.save_for_backward(out, stats, *tensors.values(), *settings.pop("tables", ()))
    ctx.call = (tuple(tensors), settings, is_direct)
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, needed: Sequence[bool], grad_out: Tensor | None, grad_lse: Tensor | None = None
) -> list[Tensor | None]:
    """One for each `differentiable` operand, of which `needed` marks some."""
    (out, stats, *saved), (names, settings, is_direct) = ctx.saved_tensors, ctx.call
    operands = dict(zip(names, saved, strict=False), **settings)
    if "functions" in operands:
        operands["tables"] = saved[len(names) :]
    if grad_out is None:
        grad_out = out.new_zeros(()).expand_as(out)
    found = _any_order(operands, needed, (out, stats, grad_out, grad_lse), is_direct=is_direct)
    return [*map(found.get, differentiable(operands))]


def _any_order(
    operands: Operands, needed: Sequence[bool], residuals: tuple[Any, ...], *, is_direct: bool
) -> dict[str, Any]:
    is_transformed = not torch.compiler.is_compiling() and (
        private.is_transforming()
        or any(x is not None and private.is_batched_gradient(x) for x in residuals[2:])
    )
    if is_transformed or torch.is_grad_enabled():
        from anyattn._frameworks.torch import derivatives  # It builds on this module.

        return derivatives.gradients(operands, [*_marked(operands, needed)], residuals)
    return first_order(operands, needed, residuals, is_direct=is_direct)


def first_order(
    operands: Operands, needed: Sequence[bool], residuals: tuple[Any, ...], *, is_direct: bool
) -> dict[str, Any]:
    # Autograd rounds each gradient to its input's dtype, and drops those that it does not need.
    if is_direct and not torch.compiler.is_compiling() and may_skip_operator(residuals[2:3]):
        return _run_backward(operands, needed, *residuals)
    if not torch.compiler.is_compiling():
        flops.register()
    results = attention_backward(*residuals, list(needed), *flatten({**operands, **_TRAINING}))
    return dict(zip(_marked(operands, needed), results, strict=True))


class _EagerAttention(torch.autograd.Function):
    """A call with gradients, less the 0.7 ms that the operators and `register_autograd` cost.

    Tracers must not see this: they would record the forward pass without its formula. A dispatch
    mode still gets the operators, and the same tensors are saved either way, for checkpointing.
    """

    @staticmethod
    def forward(ctx: Any, operands: Operands, *leaves: Tensor | None) -> Any:
        if is_direct := may_skip_operator(operands.values()):
            out, lse, stats = training.forward(decode(operands))
        else:
            out, lse, stats = attention(*flatten(operands | _TRAINING))
        _save(ctx, operands, out, stats, is_direct=is_direct)
        return (out, lse) if operands.get("return_lse") else out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], *upstream)


# `Function.apply` adds only the handling of `torch.func`, whose calls do not come this way.
attend_eagerly: Any = super(torch.autograd.Function, _EagerAttention).apply


class _PlainAttention(torch.autograd.Function):
    """The same for a call whose only arrays are q, k and v, which needs no operands.

    Making them and taking them apart again would be a third of a tiny training step.
    """

    @staticmethod
    def forward(ctx: Any, arguments: Arguments, *tensors: Tensor) -> Any:
        out, _, stats = training.forward(arguments)
        # What `_save` would save: a checkpoint may repeat the call under a mode.
        ctx.save_for_backward(out, stats, *tensors)
        ctx.options = arguments[3:]
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Any, ...]:
        out, stats, *tensors = ctx.saved_tensors
        is_usual = not (
            torch.compiler.is_compiling() or torch.is_grad_enabled() or private.is_watching()
        )
        if not is_usual or type(grad_out) is not Tensor or private.is_batched_gradient(grad_out):
            operands = given_in(Arguments(*tensors, *ctx.options))
            needed = (*ctx.needs_input_grad[1:], *[False] * len(DIFFERENTIABLE[3:]))
            found = _any_order(operands, needed, (out, stats, grad_out, None), is_direct=True)
        else:
            arguments = tuple.__new__(Arguments, (*tensors, *ctx.options))
            found = training.backward(arguments, out=out, stats=stats, grad_out=grad_out)
        return None, found.get("q"), found.get("k"), found.get("v")


attend_plainly: Any = super(torch.autograd.Function, _PlainAttention).apply


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    operands, (out, _, stats) = unflatten(inputs), output
    _save(ctx, operands, out, stats, is_direct=False)
    ctx.keeps_stats = operands["keep_stats"]
    ctx.mark_non_differentiable(stats)


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
    needs = dict(zip(NAMES, ctx.needs_input_grad, strict=False))
    constants = TENSORS.difference(DIFFERENTIABLE)
    if not ctx.keeps_stats or any(needs.get(name) for name in constants):
        raise UnsupportedError(
            "this graph recorded anyattn without the gradients that are now asked for; "
            "trace it again with inputs that require them"
        )
    needed = [*(needs.get(name, False) for name in DIFFERENTIABLE), *needs["tables"]]
    found = _gradients(ctx, needed, *upstream[:2])
    gradients = dict(zip(DIFFERENTIABLE, found, strict=False), tables=found[len(DIFFERENTIABLE) :])
    return tuple(map(gradients.get, needs))


def _under_transforms(original: Any, keys: Any, *values: Any) -> Any:
    """For a recorded call. `torch.func` can use neither `register_autograd` nor a kernel."""
    if private.functionalizes():
        return original(keys, *values)
    from anyattn._frameworks.torch import derivatives  # It builds on this module.

    out, *sums = derivatives.attend(unflatten(values))
    return out, *(_sums(values[0], 0) if it is None else it for it in sums)


attention = torch.library.custom_op(
    "anyattn::attention",
    _attention,
    mutates_args=(),
    schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
attention.register_fake(_fake_attention)
attention.register_autograd(_differentiate, setup_context=_set_up)
_LIBRARY: Any = torch.library.Library("anyattn", "IMPL")  # type: ignore[no-untyped-call]
for _key in private.BEFORE_TRANSFORMS:
    _original = torch.library.get_kernel("anyattn::attention", _key).call_boxed
    _LIBRARY.impl("attention", partial(_under_transforms, _original), _key, with_keyset=True)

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
flops.register()
