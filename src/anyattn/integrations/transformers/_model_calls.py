"""Notes each running model's `position_ids`. ModernBERT gives them to neither mask nor layer."""

from __future__ import annotations

import inspect
import threading
from typing import Any, NamedTuple

import torch

from anyattn._frameworks.torch.private import has_pre_hook
from anyattn.integrations.transformers._private import implementation_of
from anyattn.integrations.transformers._visibility import NAME


class ModelCall(NamedTuple):
    config: Any
    position_ids: Any


class _Notes:
    calls: tuple[ModelCall, ...] = ()
    documents: torch.Tensor | None = None
    """Those of the mask that is being made, if transformers will leave them out of it."""
    are_traced = False
    """Whether `documents` were found without reading any value."""


class _Thread(threading.local):
    """Dynamo can follow this, and not a context variable."""

    def __init__(self) -> None:
        self.notes = _Notes()


thread = _Thread()


def innermost_call() -> ModelCall | None:
    return thread.notes.calls[-1] if thread.notes.calls else None


def watch_calls(model: Any) -> None:
    if not has_pre_hook(model, _enter):
        model.register_forward_pre_hook(_enter, with_kwargs=True)
        model.register_forward_hook(_leave, always_call=True)


def _enter(model: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    if implementation_of(model.config) == NAME:
        names = _parameters_of(type(model)) if len(arguments) > 1 else ()
        given = {**dict(zip(names, arguments, strict=False)), **keywords}
        call = ModelCall(model.config, given.get("position_ids"))
        thread.notes.calls = (*thread.notes.calls, call)


def _leave(model: Any, arguments: Any, result: Any) -> None:
    if implementation_of(model.config) == NAME:
        thread.notes.calls = thread.notes.calls[:-1]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _parameters_of(model_class: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(model_class.forward).parameters)[1:]
