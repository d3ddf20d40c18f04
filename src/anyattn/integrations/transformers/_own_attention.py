"""Lets the models that have attention code of their own load, and says that they will use it."""

from __future__ import annotations

import sys
import warnings
from functools import cache, wraps
from typing import Any

from transformers import PreTrainedModel


@cache
def watch_models(name: str) -> None:
    """transformers has no hook for this, so the method that vets a model's choice is wrapped."""
    vet = PreTrainedModel.get_correct_attn_implementation

    @wraps(vet)
    def vet_and_prepare(model: Any, *arguments: Any, **keywords: Any) -> str:
        chosen = vet(model, *arguments, **keywords)
        if chosen == name:
            _prepare(model.__class__, name)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = vet_and_prepare  # type: ignore[assignment,method-assign]


@cache
def _prepare(model_class: type[PreTrainedModel], name: str) -> None:
    # SAM, GIT and a few more look a layer's class up by the implementation's name.
    modules = (sys.modules.get(base.__module__) for base in model_class.__mro__)
    tables = [
        table
        for module in modules
        for label, table in getattr(module, "__dict__", {}).items()
        if label.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table
    ]
    for table in tables:
        table.setdefault(name, table["eager"])
    # The test below reads a source file, which a class from a notebook lacks.
    is_in_library = model_class.__module__.startswith("transformers")
    if tables or (is_in_library and not model_class._can_set_attn_implementation()):
        warnings.warn(
            f"{model_class.__name__} comes with attention code of its own, which runs "
            f'as under attn_implementation="eager" and not on {name}',
            stacklevel=2,
        )
