"""A hundred random problems of the kinds that models pose, the same on every machine."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import TypeVar

from anyattn._core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from anyattn._problem.cases import Case, dtype_name

T = TypeVar("T")

_SEED = 0
_HEAD_SIZES = (32, 40, 48, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 192, 256)
_GROUPS = (1, 1, 1, 2, 3, 4, 4, 5, 6, 7, 8)
_DTYPES = (FLOAT32,) * 6 + (FLOAT16, BFLOAT16)
_PEAKED = 8.0
# Heads are dropped until a problem is within these, so that the sweep takes minutes.
_MOST_FLOPS = 3e9
_MOST_ELEMENTS = 2e7


class _Draw:
    """Uses only `Random.random`, whose sequence Python promises to keep."""

    def __init__(self) -> None:
        self._next = Random(_SEED).random

    def chance(self, share: float) -> bool:
        return self._next() < share

    def one_of(self, choices: Sequence[T]) -> T:
        return choices[int(self._next() * len(choices))]

    def between(self, lowest: int, highest: int) -> int:
        """Each doubling is as likely as the next."""
        return round(lowest * math.pow(highest / lowest, self._next()))

    def length(self, lowest: int, highest: int) -> int:
        length = self.between(lowest, highest)
        return 1 << round(math.log2(length)) if self.chance(0.3) else length

    def case(self, queries: int, keys: int, causal: bool) -> Case:
        kv_heads, size = self.between(1, 16), self.one_of(_HEAD_SIZES)
        heads = kv_heads * self.one_of(_GROUPS)
        return Case(
            "", "", self.between(1, 8), heads, kv_heads, queries, keys, size, size, causal=causal
        )


def _self(draw: _Draw) -> Case:
    tokens = draw.length(16, 2048)
    return draw.case(tokens, tokens, draw.chance(0.5))


def _long(draw: _Draw) -> Case:
    tokens, size = draw.length(2048, 8192), draw.one_of((32, 40, 64, 64, 80, 128))
    return replace(draw.case(tokens, tokens, draw.chance(0.6)), head_size=size, value_size=size)


def _cross(draw: _Draw) -> Case:
    """Another sequence's keys, or a causal chunk after a cached prefix."""
    queries, keys = draw.length(17, 4096), draw.length(16, 4096)
    return draw.case(queries, keys, queries < keys and draw.chance(0.6))


def _decode(draw: _Draw) -> Case:
    queries = 1 if draw.chance(0.5) else draw.between(2, 16)
    return draw.case(queries, draw.length(512, 8192), queries > 1 and draw.chance(0.7))


def _tiny_heads(draw: _Draw) -> Case:
    tokens, size = draw.length(16, 64), draw.one_of((32, 32, 40, 48, 64))
    batch, heads = draw.between(16, 256), draw.between(3, 24)
    return Case("", "", batch, heads, heads, tokens, tokens, size, size, causal=draw.chance(0.25))


_KINDS: dict[str, tuple[int, Callable[[_Draw], Case]]] = {
    "self": (32, _self),
    "long": (8, _long),
    "cross": (16, _cross),
    "decode": (32, _decode),
    "tiny-heads": (12, _tiny_heads),
}


def _shrunk(case: Case) -> Case:
    while case.rough_flops > _MOST_FLOPS or case.elements > _MOST_ELEMENTS:
        group = case.heads // case.kv_heads
        if case.batch > 1:
            case = replace(case, batch=case.batch // 2)
        elif case.kv_heads > 1:
            case = replace(case, kv_heads=case.kv_heads // 2, heads=case.kv_heads // 2 * group)
        elif group > 1:
            case = replace(case, heads=group // 2)
        else:
            break
    return case


def sweep_cases() -> tuple[Case, ...]:
    draw, cases = _Draw(), []
    for group, (count, make) in _KINDS.items():
        for number in range(1, count + 1):
            case, dtype = _shrunk(make(draw)), draw.one_of(_DTYPES)
            strided, peaked = draw.chance(0.3), draw.chance(0.2)
            traits = {"causal": case.causal, "strided": strided, "peaked": peaked}
            traits[dtype_name(dtype)] = dtype != FLOAT32
            name = "-".join([group, str(number), *(word for word, has in traits.items() if has)])
            case = replace(case, group=group, name=name, dtype=dtype, strided=strided)
            cases.append(replace(case, score_deviation=_PEAKED) if peaked else case)
    return tuple(cases)
