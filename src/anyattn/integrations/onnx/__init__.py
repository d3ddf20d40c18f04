"""ONNX's `Attention`, opsets 23 to 25: a function, and an operator for `ReferenceEvaluator`."""

import typing as _typing

from anyattn.integrations.onnx._function import attention

__all__ = ["attention"]

if _typing.TYPE_CHECKING:
    from anyattn.integrations.onnx._operator import Attention as Attention
else:

    def __getattr__(name: str) -> object:
        # Only the operator needs the onnx package.
        if name == "Attention":
            from anyattn.integrations.onnx._operator import Attention

            return Attention
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
