"""Warm calls on a GPU.

A call that differs from an earlier one only in its tensors' addresses and contents needs no checks
and no plan: it repeats that call's launches. So does a decode step whose KV cache has grown.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import gcd
from operator import itemgetter
from types import FunctionType
from typing import Any, NamedTuple

import torch

from anyattn._backends.dispatch import by_structure
from anyattn._backends.protocol import Growth, Replay, Tiles
from anyattn._call.inference import remember
from anyattn._call.parsing import traced
from anyattn._call.preparing import prepare_call
from anyattn._expr.nodes import Function
from anyattn._expr.trace import MaskBase
from anyattn._problem.options import ARRAYS, FUNCTIONS, OPTIONS, PLACES, Arguments, Kind

_ALIGNMENT = 16
_KEYS_PLANNED_ALIKE = 256
_MOST_QUERIES_OF_A_STEP = 16
_LAYOUT, _WINDOW, _DROPOUT_P = PLACES["layout"], PLACES["window"], PLACES["dropout_p"]
_SIDES = {int, type(None)}
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SETTINGS = (bool, int, float, str, torch.dtype, Tiles)
_UNSEEN = object()


class _Reader(NamedTuple):
    """For the calls whose arguments have the same types."""

    names: tuple[str, ...]
    tensors: Callable[[Any], Any]
    settings: Callable[[Any], Any]
    functions: tuple[tuple[int, str], ...]
    may_grow: bool
    """Whether only k and v have a size that follows the number of keys."""


@lru_cache(maxsize=256)
def _reader_for(types: tuple[type, ...]) -> _Reader | None:
    names, settings, functions = [], [], []
    for (name, option), given in zip(OPTIONS.items(), types, strict=True):
        if given in _TENSORS and option.kind in ARRAYS:
            names.append(name)
        elif name in FUNCTIONS and issubclass(given, (FunctionType, Function, MaskBase)):
            functions.append((PLACES[name], name))
        elif given in _SETTINGS or (given is tuple and option.kind == Kind.WINDOW):
            settings.append(name)
        elif given is not type(None):
            return None
    if names[:3] != ["q", "k", "v"] or len(settings) < 2:
        return None
    may_grow = not functions and all(
        OPTIONS[name].kind == Kind.PER_HEAD or OPTIONS[name].kind not in ARRAYS
        for name in (*names[3:], *settings)
    )
    tensors, others = (itemgetter(*map(PLACES.__getitem__, it)) for it in (names, settings))
    return _Reader(tuple(names), tensors, others, tuple(functions), may_grow)


def infer(given: tuple[Any, ...], otherwise: Callable[[tuple[Any, ...]], Any]) -> Any:
    """`otherwise` runs the calls that have no replay. A call gets one when it comes again."""
    reader = _reader_for(tuple(map(type, given)))
    if reader is None or given[_DROPOUT_P]:  # Trying to record dropout would use up a seed.
        return otherwise(given)
    if type(window := given[_WINDOW]) is tuple and not _SIDES.issuperset(map(type, window)):
        return otherwise(given)
    tensors, addresses, facts = reader.tensors(given), [], []
    for tensor in tensors:
        if not _is_ordinary(tensor):
            return otherwise(given)
        addresses.append(address := tensor.data_ptr())
        room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        facts.append(
            (
                tensor.shape,
                tensor.stride(),
                room,
                tensor.dtype,
                tensor.get_device(),
                address % _ALIGNMENT,
            )
        )
    key: tuple[Any, ...] = (reader, reader.settings(given))
    for place, name in reader.functions:
        function = traced(name, given[place], tensors[0])
        assert function
        given = (*given[:place], function, *given[place + 1 :])
        addresses += [table.address for table in function.tables]
        tables = [(table.form, table.address % _ALIGNMENT) for table in function.tables]
        # As text, -0.0 differs from 0.0, and NaN equals itself.
        key += (function.expression, repr(function.numbers), *tables)

    replay: Any = False
    if growth := reader.may_grow and _growth(facts, given[_LAYOUT] == "bshd"):
        replay = _replay_for((*key, growth[0], facts[0], *facts[3:]), reader, given, grows=True)
    if replay is False:
        replay = _replay_for((*key, *facts), reader, given, grows=False)
    result = replay(tensors, addresses, growth and growth[1]) if replay else None
    return otherwise(given) if result is None else result


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_dense = tensor.is_cuda and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_neg() or (tensor.requires_grad and torch.is_grad_enabled()))


def _growth(facts: list[Any], is_bshd: bool) -> tuple[Any, Growth] | None:
    """Of a decode step: what a replay depends on in k and v, and what it is told on each call."""
    found: list[Any] = []
    lengths, steps = set(), []
    if len(q_shape := facts[0][0]) != 4 or q_shape[2 - is_bshd] > _MOST_QUERIES_OF_A_STEP:
        return None
    for shape, strides, room, *rest in facts[1:3]:
        if len(shape) != 4:
            return None
        (entries, heads, keys, size), (by_entry, by_head, by_key, by_channel) = shape, strides
        if is_bshd:
            heads, keys, by_head, by_key = keys, heads, by_key, by_head
        last = (entries - 1) * by_entry + (heads - 1) * by_head + (keys - 1) * by_key
        if not keys or last + (size - 1) * by_channel >= room:
            return None
        found += entries, heads, size, gcd(_ALIGNMENT, by_entry, by_head, by_key), by_channel, *rest
        lengths.add(keys)
        steps.append((by_entry, by_head, by_key, by_channel))
    if len(lengths) > 1:
        return None
    return (keys // _KEYS_PLANNED_ALIKE, *found), (keys, steps[0], steps[1])


def _replay_for(key: Any, reader: _Reader, given: Any, *, grows: bool) -> Replay | bool | None:
    """None the first time, and False for a call that cannot have one."""
    replay: Any = by_structure.get(key, _UNSEEN)
    if replay is _UNSEEN:
        remember(key, replay := None)
    elif replay is None:
        _, plan, inputs, _ = prepare_call(Arguments._make(given))
        record = getattr(plan, "record", None)
        remember(key, replay := (record and record(inputs, reader.names, grows)) or False)
    return replay  # type: ignore[no-any-return]
