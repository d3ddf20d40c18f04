"""All that we read from transformers beyond its public interfaces, and what is lost without it.

Nothing here fails as it is imported. A name that a release lacks turns one feature off.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin, masking_utils


def find(module: str, name: str) -> Any:
    """`transformers.module.name`, or None."""
    try:
        return getattr(import_module(f"transformers.{module}"), name, None)
    except ImportError:
        return None


def implementation_of(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def has_own_attention(model_class: type) -> bool:
    """If transformers cannot tell, the model loads with no warning."""
    return not getattr(model_class, "_can_set_attn_implementation", lambda: True)()


def scale_kept_by(layer: Any, head_size: int) -> float | None:
    """In older releases, GPT-2 and its kin tell their scale only to eager attention."""
    if not hasattr(layer, "scale_attn_by_inverse_layer_idx"):
        return None
    scale = head_size**-0.5 if getattr(layer, "scale_attn_weights", True) else 1.0
    return scale / (layer.layer_idx + 1) if layer.scale_attn_by_inverse_layer_idx else scale


def wrap_cache_preparation(wrap: Callable[[Any], Any]) -> None:
    """`generate()` has no hook for its default cache. Without this method it keeps its own."""
    name = "_prepare_cache_for_generation"
    if prepare := getattr(GenerationMixin, name, None):
        setattr(GenerationMixin, name, wrap(prepare))


_PAGED_CACHE = find("generation.continuous_batching.cache", "PagedAttentionCache")


def is_paged_cache(value: Any) -> bool:
    return _PAGED_CACHE is not None and isinstance(value, _PAGED_CACHE)


_COLLECTOR = find("utils.output_capturing", "_active_collector")


def collected_outputs() -> Any:
    """The names that hooks are collecting. Without it, only `output_attentions` asks a layer."""
    if _COLLECTOR is None:
        return ()
    if torch.compiler.is_dynamo_compiling():  # It cannot read a context variable.
        return getattr(_COLLECTOR, "global_var", None) or ()
    return _COLLECTOR.get() or ()


# Mask functions are closures. Each is known by its code, and its captured values are its
# parameters. One that is not known is evaluated into a dense mask.


def _closure(factory: str, *parameters: str) -> object:
    """The code of what `factory` returns, or else an object that is no function's code."""
    try:
        code = getattr(masking_utils, factory)(*[bool] * len(parameters)).__code__
    except (AttributeError, TypeError):
        return object()
    return code if set(code.co_freevars) == set(parameters) else object()


CAUSAL_FUNCTION = masking_utils.causal_mask_function
BIDIRECTIONAL_FUNCTION = find("masking_utils", "bidirectional_mask_function")

CAUSAL = CAUSAL_FUNCTION.__code__
BIDIRECTIONAL = getattr(BIDIRECTIONAL_FUNCTION, "__code__", object())
AND = _closure("and_masks", "mask_functions")
OR = _closure("or_masks", "mask_functions")
WINDOW = _closure("sliding_window_overlay", "sliding_window")
TWO_WAY_WINDOW = _closure("sliding_window_bidirectional_overlay", "sliding_window")
CHUNKS = _closure("chunked_overlay", "chunk_size", "left_padding")
BLOCKS = _closure("blockwise_overlay", "block_sequence_ids")
DOCUMENTS = _closure("packed_sequence_mask_function", "packed_sequence_mask")
BY_POSITION_IDS = _closure("remap_positions_for_packed_sequence", "mask_function", "position_ids")

RESTARTS_PATTERNS = hasattr(masking_utils, "remap_positions_for_packed_sequence")
"""Whether a mask function counts from the start of a packed document, and not of its row."""


def code_of(function: Any) -> object:
    return getattr(function, "__code__", None)


def captured_by(function: Any) -> dict[str, Any]:
    values = (cell.cell_contents for cell in function.__closure__)
    return dict(zip(function.__code__.co_freevars, values, strict=True))


# The step before a mask function, which alone is given `position_ids`.


class MaskRequest(NamedTuple):
    config: Any
    batch: int
    queries: int
    keys: int
    first_position: Any
    position_ids: torch.Tensor | None
    is_cross_attention: bool
    real_tokens: torch.Tensor | None
    documents: torch.Tensor | None


def wrap_mask_preparation(name: str, revise: Callable[[MaskRequest], tuple[Any, Any]]) -> bool:
    """Lets `revise` replace `real_tokens` and `documents` for one implementation, if it can."""
    prepare = find("masking_utils", "_preprocess_mask_arguments")
    names = tuple(inspect.signature(prepare).parameters) if prepare else ()
    if names[:1] != ("config",) or "position_ids" not in names:
        return False

    def prepare_and_revise(config: Any, *arguments: Any, **keywords: Any) -> Any:
        found = prepare(config, *arguments, **keywords)
        if implementation_of(config) != name or found[0]:
            return found
        given = {**dict(zip(names[1:], arguments, strict=False)), **keywords}
        batch, queries = given[names[1]].shape[:2]
        if len(found) == 5:  # Before a cache knew its own offset.
            keys, first = found[3], given["cache_position"][0]
            queries = given["cache_position"].shape[0]
        else:
            keys, first = found[4:6]
        positions = given.get("position_ids")
        if "encoder_hidden_states" in names:
            is_cross = given.get("encoder_hidden_states") is not None
        else:
            is_cross = positions is None and _attends_across(config)
        request = MaskRequest(config, batch, queries, keys, first, positions, is_cross, *found[1:3])
        return False, *revise(request), *found[3:]

    masking_utils._preprocess_mask_arguments = prepare_and_revise
    return True


def _attends_across(config: Any) -> bool:
    marks = ("is_decoder", "add_cross_attention", "is_encoder_decoder")
    return any(getattr(config, mark, False) for mark in marks)
