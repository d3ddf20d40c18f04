"""What the integrations for PyTorch code share. Importing it says how to install PyTorch."""

from __future__ import annotations

from anyattn._core.errors import InputError

try:
    import torch
except ImportError as error:
    raise ImportError(
        f'this integration needs PyTorch ({error}); install it with: pip install "anyattn[torch]"'
    ) from error

from anyattn._frameworks.torch.tensors import FLOATING_DTYPES


def check_dtypes(names: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """The core would take integers and float8 as quantised values, which no caller here means."""
    if q.dtype == k.dtype == v.dtype and q.dtype in FLOATING_DTYPES:
        return
    floating = all(each.dtype in FLOATING_DTYPES for each in (q, k, v))
    if not (floating and torch.is_autocast_enabled(q.device.type)):
        raise InputError(
            f"{names} must have one floating dtype of 16 bits or more, "
            f"got {q.dtype}, {k.dtype} and {v.dtype}"
        )
