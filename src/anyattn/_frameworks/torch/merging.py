"""What `merge` needs to work in PyTorch's own operators, on any device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn._core.dtypes import FLOATING_NAMES
from anyattn._core.errors import InputError
from anyattn._frameworks.torch.subclasses import with_values
from anyattn._frameworks.torch.tensors import FLOATING_DTYPES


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
    values: Tensor = with_values(name, tensor)
    return values


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def constant(tensor: Tensor) -> Tensor:
    return tensor.detach()


def widest() -> torch.dtype:
    return torch.float64
