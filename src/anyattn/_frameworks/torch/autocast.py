"""Gives q, k and v the dtype that `torch.autocast` asks for."""

from __future__ import annotations

import torch

from anyattn._problem.options import Arguments

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def autocast(arguments: Arguments) -> Arguments:
    """Masks and other options keep their precision, which costs the kernels nothing."""
    q, k, v = arguments.q, arguments.k, arguments.v
    for tensor in (q, k, v):
        if not isinstance(tensor, torch.Tensor):
            return arguments
    # As in PyTorch, `out` fixes the types. Casting pages would copy every sequence's cache.
    if arguments.out is not None or arguments.block_table is not None:
        return arguments
    device = q.device.type
    if q.dtype not in _ELIGIBLE or device == "meta" or not torch.is_autocast_enabled(device):
        return arguments
    dtype = torch.get_autocast_dtype(device)
    return arguments._replace(q=_cast(q, dtype), k=_cast(k, dtype), v=_cast(v, dtype))


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.dtype in _ELIGIBLE else tensor
