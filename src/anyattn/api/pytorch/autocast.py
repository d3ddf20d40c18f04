"""Gives q, k and v the dtype that `torch.autocast` asks for."""

from __future__ import annotations

from typing import Any

import torch

from anyattn.api.options import Options, Placement

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def autocast(
    q: Any, k: Any, v: Any, options: Options, placement: Placement | None
) -> tuple[Any, Any, Any]:
    """Masks and other options keep their precision, which costs the kernels nothing."""
    for tensor in (q, k, v):
        if not isinstance(tensor, torch.Tensor):
            return q, k, v
    # As in PyTorch, `out` fixes the types. Casting pages would copy every sequence's cache.
    if options.out is not None or (placement is not None and placement.paged):
        return q, k, v
    device = q.device.type
    if q.dtype not in _ELIGIBLE or device == "meta" or not torch.is_autocast_enabled(device):
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    return _cast(q, dtype), _cast(k, dtype), _cast(v, dtype)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.dtype in _ELIGIBLE else tensor
