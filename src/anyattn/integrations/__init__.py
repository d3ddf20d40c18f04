"""Adapters that let other libraries call anyattn. Each is imported when it is first named."""

import importlib as _importlib
import typing as _typing

_NAMES = (
    "flash_attn",
    "flash_attn_interface",
    "flax",
    "flex_attention",
    "jax",
    "max",
    "onnx",
    "torch",
    "transformers",
)


def __getattr__(name: str) -> _typing.Any:
    if name in _NAMES:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
