"""Has a reentrant checkpoint compute its layer again with the attention that it first used.

Dropout's patterns differ between the two, and nothing in PyTorch would notice the change.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode, _push_mode

from anyattn._core.errors import UnsupportedError

_MARK = "_runs_on_anyattn"
_PASSING_ON = ("__torch_function__", "__enter__", "__exit__", "__init__")


def follow(block: TorchFunctionMode) -> None:
    """If an autograd function's `forward` is setting the grad mode, its `backward` gets the block.

    That step is all that a mode sees of a checkpoint, whether PyTorch's own or a library's.
    """
    if torch._C._is_fwd_grad_enabled():  # It is off in every such `forward`.
        return
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name in _PASSING_ON:
        frame = frame.f_back
    code = frame.f_code
    if code.co_name != "forward" or not code.co_argcount:
        return
    node: Any = frame.f_locals.get(code.co_varnames[0])
    if issubclass(type(node), BackwardCFunction) and not hasattr(node, _MARK):

        def enter(grad_outputs: Any) -> None:
            _push_mode(block)  # type: ignore[no-untyped-call]

        setattr(node, _MARK, True)
        # Autograd restores the thread's modes after each node, also if the node raises.
        node.register_prehook(enter)


def accept_running() -> None:
    """A block that opens during a recomputation was opened in the first computation too."""
    if node := _running():
        setattr(node, _MARK, True)


def check_running() -> None:
    if (node := _running()) and not hasattr(node, _MARK):
        raise UnsupportedError(
            "this checkpoint first ran outside use_anyattn, so anyattn cannot compute it again; "
            "call backward() outside the block too"
        )


def _running() -> Any:
    node = torch._C._current_autograd_node()
    return node if type(node).__name__ == "CheckpointFunctionBackward" else None
