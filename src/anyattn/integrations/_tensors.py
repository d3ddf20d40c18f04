"""What the integrations for PyTorch code share. Importing it says how to install PyTorch."""

from __future__ import annotations

from typing import Any

from anyattn._core.dtypes import FLOATING
from anyattn._core.errors import InputError

try:
    import torch
except ImportError as error:
    raise ImportError(
        f'this integration needs PyTorch ({error}); install it with: pip install "anyattn[torch]"'
    ) from error

_FLOATING = tuple(getattr(torch, dtype.name) for dtype in FLOATING)


def check_tensor(name: str, value: Any, axes: tuple[str, ...] | None = None) -> None:
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a PyTorch tensor, got {type(value).__name__}")
    if axes is not None and value.dim() != len(axes):
        raise InputError(f"{name} must be ({', '.join(axes)}), got shape {tuple(value.shape)}")


def check_dtypes(names: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """The core would take integers and float8 as quantised values, which no caller here means."""
    if q.dtype == k.dtype == v.dtype and q.dtype in _FLOATING:
        return
    floating = all(each.dtype in _FLOATING for each in (q, k, v))
    if not (floating and torch.is_autocast_enabled(q.device.type)):
        raise InputError(
            f"{names} must have one floating dtype of 16 bits or more, "
            f"got {q.dtype}, {k.dtype} and {v.dtype}"
        )
