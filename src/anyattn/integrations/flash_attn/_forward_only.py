"""Lets a forward pass run on tensors that need gradients, and raises if they are asked for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn._core.errors import UnsupportedError


def without_backward(result: Any, inputs: list[Tensor]) -> Any:
    """`result`, a tensor or a tuple of them, joined to the graph of `inputs`."""
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in inputs)):
        return result
    if isinstance(result, tuple):
        return tuple(_join(each, inputs) for each in result)
    return _join(result, inputs)


@torch.library.custom_op("anyattn::paged_result", mutates_args=())
def _join(result: Tensor, inputs: list[Tensor]) -> Tensor:
    return result.clone()


# An operator, since a compiler traces the backward formula along with the forward pass.
@torch.library.custom_op("anyattn::paged_backward", mutates_args=())
def _refuse(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise UnsupportedError(
        "flash_attn_varlen_func has no backward pass with block_table; train on packed keys and "
        "values, without it"
    )


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.forms = [(list(each.shape), each.dtype) for each in inputs[1]]


def _backward(ctx: Any, grad: Tensor) -> Any:
    return None, [_refuse(grad, shape, dtype) for shape, dtype in ctx.forms]


_join.register_fake(lambda result, inputs: torch.empty_like(result))
_refuse.register_fake(lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype))
_join.register_autograd(_backward, setup_context=_save)
