"""The problems that other projects' benchmarks publish."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace

from anyattn._core.dtypes import FLOAT16
from anyattn._problem.cases import Case, parse_problem


def _iree(tag: str, shapes: Iterable[tuple[int, int, int, int]]) -> tuple[Case, ...]:
    """A shape is batch times heads, queries, head size, keys."""
    names = [
        f"attention_{heads}x{queries}x{size}x{size}x{keys}x{dtype}"
        for heads, queries, size, keys in shapes
        for dtype in ("f16", "f8E4M3FNUZ")
    ]
    return tuple(replace(parse_problem(name), group=tag) for name in names)


def _cubek(name: str, shape: tuple[int, int, int, int, int], *, causal: bool = False) -> Case:
    batch, heads, queries, keys, size = shape
    return Case("cubek", name, batch, heads, heads, queries, keys, size, size, FLOAT16, causal)


_LLM = itertools.product(
    (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192), (1024, 2048, 4096, 8192, 16384), (64, 128)
)
_SDXL = ((1, 4096), (2, 1024), (4, 4096), (8, 1024), (20, 4096), (40, 1024))

PUBLISHED = {
    "llm": _iree("llm", ((heads, tokens, size, tokens) for heads, tokens, size in _LLM)),
    "sdxl": _iree("sdxl", ((b, m, 64, keys) for b, m in _SDXL for keys in (m, 64))),
    "bert": _iree("bert", ((12, 384, 64, 384), (768, 4096, 64, 64))),
    "llama3-405b": _iree("llama3-405b", ((512, m, 128, m) for m in range(1024, 8193, 1024))),
    "cubek": (
        _cubek("bert", (8, 12, 128, 128, 64)),
        _cubek("gpt2", (4, 12, 1024, 1024, 64), causal=True),
        _cubek("llama", (4, 32, 2048, 2048, 128), causal=True),
        _cubek("long-context", (1, 16, 4096, 4096, 128), causal=True),
        _cubek("encoder-decoder", (2, 16, 512, 1024, 128)),
    ),
}
