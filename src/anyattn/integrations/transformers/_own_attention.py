"""Sees models choose anyattn, and provides for those that keep some attention to themselves."""

from __future__ import annotations

import sys
import warnings
from functools import cache, wraps
from typing import Any

from transformers import PreTrainedModel

from anyattn._core.errors import UnsupportedError
from anyattn._frameworks.torch.private import has_pre_hook
from anyattn.integrations.transformers._model_calls import watch_calls
from anyattn.integrations.transformers._private import has_own_attention, implementation_of
from anyattn.integrations.transformers._selections import watch_indexers
from anyattn.integrations.transformers._visibility import NAME


@cache
def watch_models() -> None:
    """transformers has no hook for this, so the method that vets a model's choice is wrapped."""
    vet = PreTrainedModel.get_correct_attn_implementation

    @wraps(vet)
    def vet_and_prepare(model: Any, *arguments: Any, **keywords: Any) -> str:
        chosen = vet(model, *arguments, **keywords)
        if chosen == NAME:
            _prepare(model.__class__)
            watch_calls(model)
            watch_indexers(model)
            if model.config.model_type == "falcon" and not has_pre_hook(model, _refuse_weights):
                model.register_forward_pre_hook(_refuse_weights, with_kwargs=True)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = vet_and_prepare  # type: ignore[assignment,method-assign]


def _refuse_weights(model: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    if keywords.get("output_attentions") and implementation_of(model.config) == NAME:
        raise UnsupportedError(
            f"{type(model).__name__} keeps `output_attentions` from its attention function, and "
            'would return no weights; use attn_implementation="eager"'
        )


@cache
def _prepare(model_class: type[PreTrainedModel]) -> None:
    # SAM, GIT and a few more look a layer's class up by the implementation's name.
    modules = (sys.modules.get(base.__module__) for base in model_class.__mro__)
    tables = [
        table
        for module in modules
        for label, table in getattr(module, "__dict__", {}).items()
        if label.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table
    ]
    for table in tables:
        table.setdefault(NAME, table["eager"])
    # The test below reads a source file, which a class from a notebook lacks.
    is_in_library = model_class.__module__.startswith("transformers")
    if tables or (is_in_library and has_own_attention(model_class)):
        warnings.warn(
            f"{model_class.__name__} comes with attention code of its own, which runs "
            f'as under attn_implementation="eager" and not on {NAME}',
            stacklevel=2,
        )
