"""Keeps a call out of `torch.compile`'s graph. Imported only while that is tracing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


call_eagerly: Callable[..., Any] = torch.compiler.disable(_call)  # type: ignore[no-untyped-call]
