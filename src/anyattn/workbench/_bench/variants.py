"""Gives a plain workload a score function, a mask, another layout or a narrow cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyattn
from anyattn import masks
from anyattn._api.quantising import quantise
from anyattn._problem.cases import Case
from anyattn.workbench._bench.workload import Workload, aligned, make_workload

_SOFTCAP = 30.0
_DOCUMENTS = 8
_PAGE_SIZE = 16
# Lengths of prompts and passages are roughly log-normal: mostly short, with a long tail.
_MEDIAN_LENGTH = 100
_LOG_LENGTH_DEVIATION = 1.0


@dataclass(frozen=True)
class Documents(Workload):
    ids: NDArray[np.int32]
    """What the mask function looks up, for peers to write their own."""


@dataclass(frozen=True)
class Packed(Workload):
    """q, k and v are `(tokens, H, D)`."""

    offsets: NDArray[np.int64]

    def call(self) -> Callable[[], Any]:
        arrays = (self.q, self.k, self.v, self.offsets, self.offsets)
        return partial(anyattn.varlen_attention, *arrays, **self.options)

    def sequences(self) -> list[Workload]:
        """Each sequence as `(1, H, S, D)` views."""
        q, k, v = (array.swapaxes(0, 1)[None] for array in (self.q, self.k, self.v))
        spans = itertools.starmap(slice, itertools.pairwise(self.offsets))
        return [Workload(q[:, :, it], k[:, :, it], v[:, :, it], self.options) for it in spans]

    def exact(self) -> NDArray[np.float64]:
        return np.concatenate([it.exact()[0].swapaxes(0, 1) for it in self.sequences()])

    def flops_and_bytes(self) -> tuple[int, int]:
        flops, sizes = zip(*(it.flops_and_bytes() for it in self.sequences()), strict=True)
        return sum(flops), sum(sizes)


@dataclass(frozen=True)
class Restated(Workload):
    """Another way to ask for the result of `plain`."""

    plain: Workload
    plain_form: str

    def exact(self) -> NDArray[np.float64]:
        return self.plain.exact()


@dataclass(frozen=True)
class Paged(Restated):
    """k and v are pages, and the options hold their table."""

    def call(self) -> Callable[[], Any]:
        return partial(anyattn.paged_attention, self.q, self.k, self.v, **self.options)

    def flops_and_bytes(self) -> tuple[int, int]:
        return self.plain.flops_and_bytes()


def workload_of(case: Case) -> Workload:
    plain = make_workload(case)
    workload = VARIANTS[case.variant](plain) if case.variant else plain
    if case.training:
        from anyattn.workbench._bench.training import training_step  # It needs PyTorch.

        return training_step(workload)
    return workload


def _softcap(plain: Workload) -> Workload:
    return replace(plain, options={**plain.options, "softcap": _SOFTCAP})


def _alibi(plain: Workload) -> Workload:
    heads = plain.q.shape[1]
    slopes = np.exp2(-8 * np.arange(1, heads + 1) / heads).astype(np.float32)
    return replace(plain, options={**plain.options, "alibi_slopes": slopes})


def _documents(plain: Workload) -> Workload:
    """Uneven lengths, so that their edges do not fall on those of any library's blocks."""
    tokens = plain.k.shape[2]
    ends = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, _DOCUMENTS))
    ids = np.searchsorted(ends / ends[-1] * tokens, np.arange(tokens)).astype(np.int32)
    options = {**plain.options, "mask_mod": masks.documents(ids)}
    return Documents(plain.q, plain.k, plain.v, options, ids)


def _packed(plain: Workload) -> Workload:
    tokens = plain.q.shape[2]
    lengths = np.random.default_rng(0).lognormal(
        np.log(_MEDIAN_LENGTH), _LOG_LENGTH_DEVIATION, tokens
    )
    ends = np.cumsum(np.ceil(lengths), dtype=np.int64)
    offsets = np.array([0, *ends[ends < tokens], tokens], np.int64)
    q, k, v = (aligned(array[0].swapaxes(0, 1)) for array in (plain.q, plain.k, plain.v))
    return Packed(q, k, v, plain.options, offsets)


def _window_as_mask_mod(plain: Workload) -> Workload:
    left, right = plain.options["window"]
    options = {"mask_mod": lambda b, h, i, j: (j >= i - left) & (j <= i + right)}
    return Restated(plain.q, plain.k, plain.v, options, plain, "window=")


def _paged(plain: Workload) -> Workload:
    batch, heads, keys, _ = plain.k.shape
    order = np.random.default_rng(0).permutation(batch * keys // _PAGE_SIZE)

    def shuffled_pages(array: NDArray[Any]) -> NDArray[Any]:
        return aligned(array.swapaxes(1, 2).reshape(len(order), _PAGE_SIZE, heads, -1)[order])

    options = {
        **plain.options,
        "block_table": np.argsort(order).reshape(batch, -1).astype(np.int32),
        "kv_lengths": np.full(batch, keys, np.int32),
    }
    k, v = shuffled_pages(plain.k), shuffled_pages(plain.v)
    return Paged(plain.q, k, v, options, plain, "contiguous")


def _int8_cache(plain: Workload) -> Workload:
    (k, k_scale), (v, v_scale) = quantise(plain.k, "int8"), quantise(plain.v, "int8")
    options = {**plain.options, "k_scale": k_scale, "v_scale": v_scale}
    # Both get the rounded values, so that one answer checks both.
    widened = replace(plain, k=aligned(k * k_scale), v=aligned(v * v_scale))
    return Restated(plain.q, aligned(k), aligned(v), options, widened, "float32")


VARIANTS: dict[str, Callable[[Workload], Workload]] = {
    "softcap": _softcap,
    "alibi": _alibi,
    "documents": _documents,
    "packed": _packed,
    "mask_mod": _window_as_mask_mod,
    "paged": _paged,
    "int8": _int8_cache,
}
