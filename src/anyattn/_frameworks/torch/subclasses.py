"""Tensor subclasses, whose values need not be what their memory holds."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch.private import FAKE_TYPES, without_subclass_functions

ORDINARY = frozenset((Tensor, torch.nn.Parameter, *FAKE_TYPES))


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FAKE_TYPES)


def is_opaque(value: Any) -> bool:
    """Whether this is a tensor that gives PyTorch's operators a meaning of its own."""
    kind: Any = type(value)
    if not isinstance(value, Tensor) or kind in ORDINARY:
        return False
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or _is_causal_bias(value)


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def shapes_results(value: Any) -> bool:
    """Whether this is a subclass that PyTorch's operators would give their results too."""
    if type(value) in ORDINARY or not isinstance(value, Tensor):
        return False
    return is_sharded(value) or not is_opaque(value)


def with_values(name: str, value: Any) -> Any:
    """An opaque tensor as the ordinary one that it evaluates to. Anything else as it is."""
    if not is_opaque(value) or value.is_nested:
        return value
    if _is_causal_bias(value):
        raise InputError(
            f"{name} is a CausalBias, which holds no values; pass causal=True instead, with "
            "q_offset=0 for causal_upper_left"
        )
    # A lazy tensor evaluates itself for this. A sharded or masked one stays what it is.
    values = _asked(name, value, "clone")
    if is_opaque(values):
        raise _no_values(name, value)
    return values


def readable(name: str, tensor: Tensor) -> Tensor:
    """A tensor whose memory holds a subclass's values: its own memory, where that does."""
    values = _asked(name, with_values(name, tensor), "detach")
    with without_subclass_functions():
        return values if is_opaque(values) else values.as_subclass(Tensor)


def check_writable(name: str, tensor: Tensor) -> None:
    if type(tensor) in ORDINARY or tensor.is_nested:
        return
    values = readable(name, tensor)
    with without_subclass_functions():
        if is_opaque(tensor) or values.data_ptr() != tensor.data_ptr():
            raise _no_values(name, tensor)


def _asked(name: str, tensor: Tensor, method: str) -> Tensor:
    try:
        values: Tensor = getattr(tensor, method)()
    except (RuntimeError, TypeError, ValueError) as error:
        raise _no_values(name, tensor) from error
    return values


def _is_causal_bias(tensor: Tensor) -> bool:
    """It overrides only attention, so any other operator reads its uninitialised memory."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(tensor, module.CausalBias)


def _no_values(name: str, tensor: Tensor) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is a {type(tensor).__name__}, a tensor subclass that does not hold its values in "
        "memory of its own; pass an ordinary tensor, such as a DTensor's full_tensor() or a "
        "MaskedTensor's to_tensor(fill)"
    )
