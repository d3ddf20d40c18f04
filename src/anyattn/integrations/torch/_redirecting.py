"""Catches PyTorch's attention calls as they are dispatched, so that nothing has to be patched."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from contextlib import ContextDecorator, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch.backends import mha
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode

from anyattn._core.checks import flag
from anyattn.integrations.torch import _checkpoints
from anyattn.integrations.torch._function import scaled_dot_product_attention


def _check_padding(mask: torch.Tensor, keys: int, batch: int) -> None:
    """PyTorch's own check has a message that dynamo cannot trace."""
    if mask.shape != (batch, keys):
        raise AssertionError(f"key_padding_mask must be {(batch, keys)}, got {tuple(mask.shape)}")


def _body_of(function: Any) -> Callable[..., Any]:
    """A copy of one of PyTorch's Python functions that does not first offer itself to a mode.

    `torch.overrides.redispatch_function` does this too, but only in the newest releases.
    """
    names = function.__globals__ | dict.fromkeys(
        ("has_torch_function", "has_torch_function_unary"), lambda _: False
    )
    names["_check_key_padding_mask"] = _check_padding
    del names["__name__"]  # Or dynamo would look the names up in PyTorch's module.
    body = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def _never_compile_alone(handler: Any) -> None:
    """After a graph break dynamo would, and then answer `x.is_nested` with the code for `x.ndim`.

    It can still inline the handler.
    """
    from torch._dynamo.eval_frame import skip_code

    skip_code(handler.__code__)


_ATTENTION = (
    torch._C._nn.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
_MULTI_HEAD = torch.nn.functional.multi_head_attention_forward
# A mode is off inside the functions that it handles, and these call attention themselves: the
# backward passes do when they compute a checkpointed layer again.
_CALLERS = {
    function: _body_of(function)
    for function in (
        _MULTI_HEAD,
        torch.Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
    )
}
_SET_GRAD_MODE = torch._C._set_grad_enabled
_WATCHED = frozenset((*_ATTENTION, *_CALLERS, _SET_GRAD_MODE))
_LOCK = threading.Lock()
_fast_paths_before: list[bool] = []
"""PyTorch's setting as each open block found it. Whichever closes last restores the first."""


class use_anyattn(TorchFunctionMode, ContextDecorator):
    """Sends this thread's calls of PyTorch's `scaled_dot_product_attention` to anyattn.

    A context manager or a decorator. It catches the function under any name. The native fast
    paths of `nn.MultiheadAttention` and `nn.TransformerEncoder` bypass it, so they are off in
    every thread while a block is open.

    Args:
        drop_weights: Has `nn.MultiheadAttention` return None for its weights, so that calls with
            `need_weights=True` can arrive too. Otherwise they stay with PyTorch, and warn.

    Attributes:
        calls: The calls that arrived, outside `torch.compile`. The innermost block counts them.
        missed: The calls that stayed with PyTorch, because they asked for the weights.
    """

    def __init__(self, *, drop_weights: bool = False) -> None:
        self._drops_weights = flag("drop_weights", drop_weights)
        self.calls = self.missed = 0
        if not is_dynamo_compiling():
            _never_compile_alone(use_anyattn.__torch_function__)

    def __enter__(self) -> use_anyattn:
        _push_mode(self)  # type: ignore[no-untyped-call]
        if not is_dynamo_compiling():
            _checkpoints.accept_running()
        # The layers avoid their fast paths under a mode, but dynamo tells them that there is none.
        with nullcontext() if is_dynamo_compiling() else _LOCK:
            _fast_paths_before.append(mha.get_fastpath_enabled())
            mha._is_fastpath_enabled = False  # Dynamo cannot trace the setter.
        return self

    def __exit__(self, *exception: Any) -> None:
        with nullcontext() if is_dynamo_compiling() else _LOCK:
            mha._is_fastpath_enabled = _fast_paths_before.pop()
        _pop_mode()  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _WATCHED:
            if is_dynamo_compiling() and getattr(func, "__name__", None) == "unflatten":
                func = torch.unflatten  # Under a mode, dynamo fails on the method of that name.
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if func is _SET_GRAD_MODE:
            if not is_dynamo_compiling():
                _checkpoints.follow(self)
            return func(*args, **kwargs)
        if func not in _CALLERS:
            if not is_dynamo_compiling():
                _checkpoints.check_running()
            out = scaled_dot_product_attention(*args, **kwargs)
            self._count("calls")
            return out
        if func is _MULTI_HEAD and kwargs.get("need_weights", True):
            if not self._drops_weights:
                self._report_miss()
                return func(*args, **kwargs)
            kwargs = kwargs | {"need_weights": False}
        _push_mode(self)  # type: ignore[no-untyped-call]
        try:
            return _CALLERS[func](*args, **kwargs)
        finally:
            _pop_mode()  # type: ignore[no-untyped-call]

    def _count(self, name: str) -> None:
        # A graph would depend on the count, and be compiled again for every call.
        if not is_dynamo_compiling():
            with _LOCK:
                setattr(self, name, getattr(self, name) + 1)

    def _report_miss(self) -> None:
        self._count("missed")
        warnings.warn(
            "nn.MultiheadAttention was asked for its weights, which anyattn never stores, so "
            "PyTorch computes this call; pass need_weights=False, or "
            "use_anyattn(drop_weights=True) if the model does not read them",
            stacklevel=1,
        )
