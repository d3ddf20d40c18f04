"""PyTorch: its tensors, and the operator for calls with gradients, compiled or traced."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def is_compiling() -> bool:
    """Whether PyTorch is compiling or exporting. It does not import PyTorch."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling()


def uncompiled(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Keeps a function from `torch.compile`, which cannot follow memory by its address."""

    @wraps(function)
    def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from anyattn._frameworks.torch.eager import call_eagerly

            result: _Result = call_eagerly(partial(function, *arguments, **keywords))
            return result
        return function(*arguments, **keywords)

    # Dynamo passes over a code object for good once it has seen it run without a tensor.
    call.__code__ = call.__code__.replace()  # type: ignore[attr-defined]
    return call


def without_dynamo(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A slower `uncompiled`, which also keeps Dynamo from all that the function calls."""

    @wraps(function)
    def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **keywords)
        from anyattn._frameworks.torch.eager import call_eagerly

        result: _Result = call_eagerly(partial(function, *arguments, **keywords))
        return result

    return call


def holds_transformed_integers(value: object) -> bool:
    """Under `torch.func` a tensor has no memory to view, but it can be a table as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor) or value.is_floating_point():
        return False
    from anyattn._frameworks.torch import private

    return bool(private.transforms())
