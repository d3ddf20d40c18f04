"""Sends a call through the operator, or says why it cannot have its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyattn.api.options import Options, Placement
from anyattn.api.pytorch import converting, operators, plain
from anyattn.api.pytorch.autocast import autocast
from anyattn.api.pytorch.operands import DIFFERENTIABLE, Operands
from anyattn.errors import UnsupportedError
from anyattn.frameworks import torch_tensors
from anyattn.frameworks.torch_subclasses import ORDINARY, with_values

_CONSTANTS = ("alibi_slopes", "q_scale", "k_scale", "v_scale")


def is_needed(q: Any, k: Any, v: Any, options: Options) -> bool:
    """Whether the operator may serve a call that could not be run on its tensors' memory."""
    tensors = [each for each in (q, k, v, *options) if isinstance(each, Tensor)]
    return isinstance(q, Tensor) and (
        _needs_gradients(*tensors)
        or torch_tensors.fx_is_tracing()
        or torch._guards.detect_fake_mode(tensors) is not None
    )


def attend(q: Tensor, k: Any, v: Any, options: Options, placement: Placement | None) -> Any:
    """For a call made in eager mode, or by a tracer that runs Python as it is."""
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            "q is under torch.vmap or a torch.func transform, which anyattn does not support; "
            "use its batch axis, and torch.autograd for gradients"
        )
    if torch._C._is_tracing():
        raise UnsupportedError("q is being traced by torch.jit.trace; use torch.export")
    if forward_ad._current_level >= 0:
        _refuse_tangents({"q": q, "k": k, "v": v, **options._asdict()})
    if options.out is not None:
        cause = "with gradients" if _needs_gradients(q, k, v, *options) else "while tracing"
        raise UnsupportedError(f"out cannot be used {cause}; take the returned tensor instead")
    if placement and placement.paged and _needs_gradients(q, k, v, *options):
        raise UnsupportedError(
            "paged_attention has no gradients; call it under torch.no_grad(), and train with "
            "attention or varlen_attention"
        )
    # A subclass's own dispatch would be handed the operator, and knows nothing of it.
    if _has_subclasses(q, k, v, options, placement):
        q, k, v = map(with_values, "qkv", (q, k, v))
        options = Options._make(map(with_values, Options._fields, options))
        placement = placement and Placement._make(map(with_values, Placement._fields, placement))
    if plain.is_plain(q, k, v, options, placement) and not _trains_constants(options):
        return _run(plain.operands_of(q, k, v, options, placement))
    return _run(converting.operands_of(q, k, v, options, placement))


def attend_in_graph(q: Any, k: Any, v: Any, options: Options, placement: Placement | None) -> Any:
    """For a call that dynamo is reading. None if it has to run outside the graph."""
    if not plain.is_plain(q, k, v, options, placement) or _trains_constants(options):
        return None
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return None
    if _has_subclasses(q, k, v, options, placement):
        return None
    q, k, v = autocast(q, k, v, options, placement)
    return _run(plain.operands_of(q, k, v, options, placement))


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


def _has_subclasses(q: Any, k: Any, v: Any, options: Options, placement: Placement | None) -> bool:
    values = (q, k, v, *options, *(placement or ()))
    return any(isinstance(value, Tensor) and type(value) not in ORDINARY for value in values)


def _trains_constants(options: Options) -> bool:
    return _needs_gradients(*[getattr(options, name) for name in _CONSTANTS])


def _refuse_tangents(arguments: dict[str, Any]) -> None:
    unpack: Any = forward_ad.unpack_dual
    for name, value in arguments.items():
        if isinstance(value, Tensor) and unpack(value).tangent is not None:
            raise UnsupportedError(
                f"{name} requires gradients in forward mode, and anyattn has only reverse mode"
            )
