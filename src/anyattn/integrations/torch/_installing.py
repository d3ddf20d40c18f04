"""The two switches: one for the process, and one for a block of one thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch

from anyattn.integrations.torch._kernels import register
from anyattn.integrations.torch._switch import Switch, thread

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _eager(function: _Function) -> _Function:
    """Dynamo would put off the change of state, and the kernels would not see it in time."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **keywords)
        from anyattn._frameworks.torch.eager import call_eagerly

        return call_eagerly(partial(function, *arguments, **keywords))

    return cast(_Function, call)


@_eager
def install(*, drop_weights: bool = False) -> Switch:
    """Sends every call of PyTorch's `scaled_dot_product_attention`, in all threads, to anyattn.

    Args:
        drop_weights: Has `nn.MultiheadAttention` return None for its weights, so that calls with
            `need_weights=True` can arrive too. Otherwise they stay with PyTorch, and warn.

    Returns:
        The counts of calls from now on. A later `install` replaces this one.
    """
    switch = Switch(drop_weights=drop_weights)
    register()
    type(thread).installed = switch
    return switch


@_eager
def uninstall() -> None:
    """Ends `install`, if it is on. Open `use_anyattn` blocks go on."""
    type(thread).installed = None


class _Restores(threading.local):
    def __init__(self) -> None:
        self.settings: list[Any] = []


_restores = _Restores()


class use_anyattn(Switch, ContextDecorator):
    """`install`, for the threads that enter it. A context manager or a decorator.

    The innermost block counts the calls, in `calls` and `missed`.
    """

    @_eager
    def __enter__(self) -> use_anyattn:
        register()
        # A GPU's backward pass would recompute checkpoints in a thread that is outside the block.
        _restores.settings.append(torch.autograd.set_multithreading_enabled(False))
        thread.blocks.append(self)
        return self

    @_eager
    def __exit__(self, *exception: Any) -> None:
        # Coroutines share a thread, and may close their blocks in any order.
        del thread.blocks[-1 - thread.blocks[::-1].index(self)]
        _restores.settings.pop().__exit__(None, None, None)
