"""Keeps a call out of `torch.compile`'s graph. Imported only while that is tracing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


call_eagerly: Callable[..., Any] = torch.compiler.disable(_call)  # type: ignore[no-untyped-call]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def exports_to_onnx() -> bool:
    """Dynamo would answer False, as ONNX's exporter turns to it when a call cannot be exported."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
