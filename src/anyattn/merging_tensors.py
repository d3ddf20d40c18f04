"""`merge` in PyTorch's own operators, which autograd and compilers can follow on any device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn.dtypes import FLOATING_NAMES
from anyattn.errors import InputError
from anyattn.frameworks.torch_tensors import FLOATING_DTYPES


def is_needed(outs: Any, lses: Any) -> bool:
    """Whether all the parts are tensors, and NumPy cannot work on their memory."""
    parts = [part for x in (outs, lses) for part in (x if isinstance(x, (list, tuple)) else [x])]
    if not all(isinstance(part, Tensor) for part in parts):
        return False
    return torch.compiler.is_compiling() or any(
        (part.requires_grad and torch.is_grad_enabled()) or not part.is_cpu for part in parts
    )


def floats(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in FLOATING_DTYPES:
        raise InputError(f"{name} must be {FLOATING_NAMES}, got dtype {tensor.dtype}")
    return tensor


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], heads_last: bool
) -> tuple[Tensor, Tensor]:
    """Each `where` keeps a NaN out of the gradients as well, which a weight of zero would not."""
    stacked = torch.stack(list(lses)).double()
    present = stacked != -math.inf
    has_keys = present.any(0)
    peak = torch.where(has_keys, stacked.detach().amax(0), 0)
    terms = (torch.where(present, stacked, -math.inf) - peak).exp()
    total = torch.where(has_keys, terms.sum(0), 1)
    lse = torch.where(has_keys, peak + total.log(), -math.inf)

    dtype = torch.promote_types(outs[0].dtype, torch.float32)
    weights = (terms / total).to(dtype)
    if heads_last:
        weights, present = weights.mT, present.mT
    out = weights.new_zeros(())
    for index, part in enumerate(outs):
        rows, weight = present[index, ..., None], weights[index, ..., None]
        out = out + torch.where(rows, part, 0) * torch.where(rows, weight, 0)
    return out.to(outs[0].dtype), lse.to(lses[0].dtype)
