"""The two switches: one for the process, and one for a block of one thread."""

from __future__ import annotations

from contextlib import ContextDecorator
from typing import Any

import torch

from anyattn._frameworks.torch import without_dynamo
from anyattn.integrations.torch._kernels import register
from anyattn.integrations.torch._switch import Switch, thread


# Dynamo would put off each change of state, and the kernels would not see it in time.
@without_dynamo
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


@without_dynamo
def uninstall() -> None:
    """Ends `install`, if it is on. Open `use_anyattn` blocks go on."""
    type(thread).installed = None


class use_anyattn(Switch, ContextDecorator):
    """`install`, for the threads that enter it. A context manager or a decorator.

    The innermost block counts the calls, in `calls` and `missed`.
    """

    @without_dynamo
    def __enter__(self) -> use_anyattn:
        register()
        # A GPU's backward pass would recompute checkpoints in a thread that is outside the block.
        thread.autograd_settings.append(torch.autograd.set_multithreading_enabled(False))
        thread.blocks.append(self)
        return self

    @without_dynamo
    def __exit__(self, *exception: Any) -> None:
        # Coroutines share a thread, and may close their blocks in any order.
        del thread.blocks[-1 - thread.blocks[::-1].index(self)]
        thread.autograd_settings.pop().__exit__(None, None, None)
