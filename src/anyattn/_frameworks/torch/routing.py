"""Sends a call through the operator, or says why it cannot have its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyattn._core.errors import UnsupportedError
from anyattn._frameworks.torch import converting, operators, plain
from anyattn._frameworks.torch import tensors as torch_tensors
from anyattn._frameworks.torch.autocast import autocast
from anyattn._frameworks.torch.operands import DIFFERENTIABLE, Operands
from anyattn._frameworks.torch.subclasses import ORDINARY, with_values
from anyattn._problem.options import Arguments

_CONSTANTS = ("alibi_slopes", "q_scale", "k_scale", "v_scale")


def is_needed(arguments: Arguments) -> bool:
    """Whether the operator may serve a call that could not be run on its tensors' memory."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    return isinstance(arguments.q, Tensor) and (
        _needs_gradients(*tensors)
        or torch_tensors.fx_is_tracing()
        or torch._guards.detect_fake_mode(tensors) is not None
    )


def attend(arguments: Arguments) -> Any:
    """For a call made in eager mode, or by a tracer that runs Python as it is."""
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            "q is under torch.vmap or a torch.func transform, which anyattn does not support; "
            "use its batch axis, and torch.autograd for gradients"
        )
    if torch._C._is_tracing():
        raise UnsupportedError("q is being traced by torch.jit.trace; use torch.export")
    if forward_ad._current_level >= 0:
        _refuse_tangents(arguments._asdict())
    if arguments.out is not None:
        cause = "with gradients" if _needs_gradients(*arguments) else "while tracing"
        raise UnsupportedError(f"out cannot be used {cause}; take the returned tensor instead")
    if arguments.block_table is not None and _needs_gradients(*arguments):
        raise UnsupportedError(
            "paged_attention has no gradients; call it under torch.no_grad(), and train with "
            "attention or varlen_attention"
        )
    # A subclass's own dispatch would be handed the operator, and knows nothing of it.
    if _has_subclasses(arguments):
        arguments = Arguments._make(map(with_values, Arguments._fields, arguments))
    if plain.is_plain(arguments) and not _trains_constants(arguments):
        return _run(plain.operands_of(arguments))
    return _run(converting.operands_of(arguments))


def attend_in_graph(arguments: Arguments) -> Any:
    """For a call that dynamo is reading. None if it has to run outside the graph."""
    if not plain.is_plain(arguments) or _trains_constants(arguments):
        return None
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return None
    if _has_subclasses(arguments):
        return None
    arguments = autocast(arguments)
    return _run(plain.operands_of(arguments))


def _run(operands: Operands) -> Any:
    keep_stats = _needs_gradients(*operands[: len(DIFFERENTIABLE)])
    is_traced = torch.compiler.is_compiling() or torch_tensors.fx_is_tracing()
    run: Any = operators.attention if is_traced else operators.EagerAttention.apply
    out, lse, _ = run(*operands._replace(keep_stats=keep_stats))
    return (out, lse) if operands.return_lse else out


def _needs_gradients(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )


def _has_subclasses(arguments: Arguments) -> bool:
    return any(isinstance(value, Tensor) and type(value) not in ORDINARY for value in arguments)


def _trains_constants(arguments: Arguments) -> bool:
    return _needs_gradients(*[getattr(arguments, name) for name in _CONSTANTS])


def _refuse_tangents(arguments: dict[str, Any]) -> None:
    unpack: Any = forward_ad.unpack_dual
    for name, value in arguments.items():
        if isinstance(value, Tensor) and unpack(value).tangent is not None:
            raise UnsupportedError(
                f"{name} requires gradients in forward mode, and anyattn has only reverse mode"
            )
