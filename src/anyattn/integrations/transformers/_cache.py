"""A transformers cache that grows in place, and its use by `generate()`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from anyattn._core.checks import shown
from anyattn._core.errors import InputError, UnsupportedError
from anyattn.integrations.transformers._buffers import Buffers, States
from anyattn.integrations.transformers._private import implementation_of, wrap_cache_preparation
from anyattn.integrations.transformers._visibility import NAME

_STORAGE = {"int8": torch.int8, "float8_e4m3fn": torch.float8_e4m3fn}
_KNOWN_UPDATES = (DynamicLayer.update, DynamicSlidingWindowLayer.update)


class Cache(DynamicCache):
    """transformers' `DynamicCache`, without its copy of every key and value for each new token.

    Args:
        config: The model's. It says which layers keep only a sliding window.
        dtype: "int8" or "float8_e4m3fn" stores keys and values in 8 bits, with a float32 scale
            for each token of each head. None stores them as the model gives them.
    """

    # The layers are transformers' own, and hold views of the buffers. So whatever crops or
    # replaces their tensors works as ever, and the next update takes up what it finds.

    def __init__(self, config: Any, dtype: str | torch.dtype | None = None) -> None:
        if not hasattr(config, "get_text_config"):
            raise InputError(f"config must be a model's config, got {type(config).__name__}")
        self._storage = _STORAGE.get(str(dtype).removeprefix("torch."))
        if dtype is not None and self._storage is None:
            raise InputError(f'dtype must be "int8", "float8_e4m3fn" or None, got {shown(dtype)}')
        super().__init__(config=config)
        self._buffers: dict[int, Buffers] = {}
        layers = [layer for layer in self.layers if isinstance(layer, DynamicLayer)]
        if dtype is not None and not (layers and all(map(_is_known, layers))):
            raise UnsupportedError(
                f"{config.model_type} models do not cache plain keys and values, so their cache "
                "cannot be quantised; leave dtype out"
            )

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> States:
        if self._storage is None:
            # Autograd and graphs need tensors whose memory is never written again.
            if torch.is_grad_enabled() or torch.compiler.is_compiling():
                self._buffers.pop(layer_idx, None)
                return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        elif key_states.requires_grad or value_states.requires_grad:
            raise UnsupportedError(
                "a quantised cache passes no gradient; call the model under torch.no_grad()"
            )
        elif torch.compiler.is_compiling():
            return self._append_eagerly(key_states, value_states, layer_idx, args, kwargs)  # type: ignore[no-any-return]
        return self._append(key_states, value_states, layer_idx, args, kwargs)

    def _append(
        self, keys: torch.Tensor, values: torch.Tensor, index: int, args: Any, kwargs: Any
    ) -> States:
        layer: Any = self.layers[index] if index < len(self.layers) else None
        if not (_is_known(layer) and _is_plain(keys) and _is_plain(values)):
            return super().update(keys, values, index, *args, **kwargs)
        if not layer.is_initialized or not layer.keys.numel():
            layer.is_initialized = False
            super().update(keys[:, :, :0], values[:, :, :0], index, *args, **kwargs)
        if not (_continues(layer.keys, keys) and _continues(layer.values, values)):
            # transformers promotes the dtypes, or says which sizes differ.
            return super().update(keys, values, index, *args, **kwargs)

        buffers = self._buffers_of(index)
        buffers.append(keys, values)
        visible: States = buffers.states
        if type(layer).update is DynamicSlidingWindowLayer.update:
            layer.cumulative_length += keys.shape[2]
            if getattr(layer, "record_past", False):  # Until the next crop.
                visible = buffers.last(layer.sliding_window - 1 + keys.shape[2])
            else:
                buffers.keep_last(layer.sliding_window - 1)
        layer.keys, layer.values = buffers.states
        return visible

    _append_eagerly = torch.compiler.disable(_append)  # type: ignore[no-untyped-call]

    def _buffers_of(self, index: int) -> Buffers:
        layer: Any = self.layers[index]
        buffers, held = self._buffers.get(index), (layer.keys, layer.values)
        if buffers is None or not buffers.follow(held):
            buffers = self._buffers[index] = Buffers.holding(self._storage, held)
        return buffers

    def reset(self) -> None:
        self._buffers.clear()
        layer: Any
        for layer in filter(_is_known, self.layers):  # Older releases would zero the tokens.
            layer.keys, layer.values, layer.is_initialized = None, None, False
        super().reset()  # type: ignore[no-untyped-call]

    def reorder_cache(self, beam_idx: Any) -> None:
        self._rearrange(super().reorder_cache, beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._rearrange(super().batch_repeat_interleave, repeats)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._rearrange(super().batch_select_indices, indices)

    def _rearrange(self, method: Callable[[Any], None], argument: Any) -> None:
        """Lets each layer rearrange its other state, and row numbers in place of its tokens."""
        taken = []
        for index in list(self._buffers):
            layer: Any = self.layers[index]
            if layer.get_seq_length():
                buffers = self._buffers_of(index)
                rows = torch.arange(layer.keys.shape[0], device=layer.keys.device)
                layer.keys = layer.values = rows.view(-1, 1, 1, 1)
                taken.append((layer, buffers))
        try:
            method(argument)
            for layer, buffers in taken:
                buffers.select(layer.keys.flatten())
                layer.keys, layer.values = buffers.states  # Frees the old memory at once.
        finally:
            for layer, buffers in taken:
                layer.keys, layer.values = buffers.states


def _is_known(layer: Any) -> bool:
    return getattr(type(layer), "update", None) in _KNOWN_UPDATES


def _is_plain(states: Any) -> bool:
    return type(states) is torch.Tensor and states.ndim == 4


def _continues(held: torch.Tensor, new: torch.Tensor) -> bool:
    old, shape = held.shape, new.shape
    is_alike = held.dtype is new.dtype and held.device == new.device and len(old) == 4
    return is_alike and old[0] == shape[0] and old[1] == shape[1] and old[3] == shape[3]


@cache
def watch_generation() -> None:
    wrap_cache_preparation(_preparing_in_place)


def _preparing_in_place(prepare: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(prepare)
    def prepare_in_place(
        model: Any, generation_config: Any, model_kwargs: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        names = ("cache", "past_key_values")
        given = [name for name in names if model_kwargs.get(name) is not None]
        for name in given:
            if isinstance(model_kwargs[name], Cache) and model.config.is_encoder_decoder:
                cross = DynamicCache(config=model.config.get_text_config(decoder=True))
                model_kwargs[name] = EncoderDecoderCache(model_kwargs[name], cross)
        result = prepare(model, generation_config, model_kwargs, *arguments, **keywords)
        if not given and generation_config.cache_implementation is None:
            for name in names:
                made = model_kwargs.get(name)
                if isinstance(made, EncoderDecoderCache):  # Cross-attention's never grows.
                    made.self_attention_cache = _in_place(model, made.self_attention_cache)
                elif made is not None:
                    model_kwargs[name] = _in_place(model, made)
        return result

    return prepare_in_place


def _in_place(model: Any, made: Any) -> Any:
    """A `Cache` with the layers of the one that transformers made, if it can serve the model."""
    config = model.config.get_text_config(decoder=True)
    is_ours = NAME in (implementation_of(config), implementation_of(model.config))
    if not (is_ours and type(made) is DynamicCache and any(map(_is_known, made.layers))):
        return made
    if getattr(config, "kv_lora_rank", None) and getattr(model, "is_quantized", False):
        return made  # MLA's cache goes into a linear layer, and quantised ones need it contiguous.
    ours = Cache(config)
    ours.layers = made.layers
    return ours
