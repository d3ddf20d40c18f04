"""A case with its data: the arguments of one call, and what a contender makes of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import anyattn
from anyattn._api import prepare
from anyattn._core.arrays import aligned_bytes
from anyattn._core.dtypes import QUANTISED, by_name
from anyattn._problem import visibility
from anyattn._problem.options import Kind, names_of

SCALES = names_of(Kind.SCALE)
PAGE_SIZE = 16

_CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class Workload:
    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]
    options: dict[str, Any]
    """The call's keywords."""
    _: KW_ONLY
    device: str | None = None
    """If set, the call gets PyTorch tensors on this device."""
    grad_out: NDArray[Any] | None = None
    """If set, the gradients of q, k and v are computed too."""
    tangents: tuple[NDArray[Any], ...] = ()
    """If set, those of q, k and v, from which forward mode computes the output's too."""
    score_deviation: float = 1.0
    document_ids: NDArray[np.int32] | None = None
    """What the mask function looks up, for peers to write their own."""
    relative_bias: NDArray[Any] | None = None
    """If set, a `score_mod` adds this table, `(H, Sq + Sk)`, by the distance from query to key."""
    learns_bias: bool = False
    block_mask: str | None = None
    """If set, the call goes through the FlexAttention drop-in, with "our" or "PyTorch's" mask."""
    views: str | None = None
    """If set, each call gets other views of the tensors, with "new" or "repeated" strides."""
    appends: str | None = None
    """If set, what is timed writes the cache: a "token", "turned token", "prompt" or "copy"."""
    plain: Workload | None = None
    """The call that shows what this one's feature costs."""
    form: str = "attention"
    """Its name in a report."""
    layers: int = 1

    @property
    def function(self) -> Callable[..., Any]:
        if "block_table" in self.options:
            return anyattn.paged_attention
        return anyattn.varlen_attention if "cu_seqlens_q" in self.options else anyattn.attention

    @property
    def is_quantised(self) -> bool:
        return by_name(self.q.dtype.name) in QUANTISED

    def call(self) -> Callable[[], Any]:
        """The forward call on the NumPy arrays."""
        return partial(self.function, self.q, self.k, self.v, **self.options)

    def with_options(self, **options: Any) -> Workload:
        return replace(self, options=self.options | options)

    def each_layer(self) -> Iterator[Workload]:
        """Itself, and then with copies of the KV cache."""
        yield self
        for _ in range(1, self.layers):
            yield self._with_own_cache()

    def _with_own_cache(self) -> Workload:
        k, is_latent = aligned(self.k), np.may_share_memory(self.k, self.v)
        v = k[..., : self.v.shape[3]] if is_latent else aligned(self.v)
        return replace(self, k=k, v=v, plain=self.plain and self.plain._with_own_cache())

    def sequences(self) -> list[Workload]:
        """Each packed sequence, as `(1, H, S, D)` views."""
        options = {name: it for name, it in self.options.items() if "cu_seqlens" not in name}
        q, k, v = (array.swapaxes(0, 1)[None] for array in (self.q, self.k, self.v))
        spans = itertools.starmap(slice, itertools.pairwise(self.options["cu_seqlens_q"]))
        return [Workload(q[:, :, it], k[:, :, it], v[:, :, it], options) for it in spans]

    def flops_and_bytes(self) -> tuple[int, int]:
        if self.plain and self.appends == "prompt":
            return 0, sum(it.k.nbytes + it.v.nbytes for it in (self, self.plain))
        if self.plain and "block_table" in self.options:
            (flops, size), table = self.plain.flops_and_bytes(), self.options["block_table"]
            repeated = table.size - len(np.unique(table))  # A shared page is moved once.
            return flops, size - repeated * (self.k[0].nbytes + self.v[0].nbytes)
        if "cu_seqlens_q" in self.options:
            each, sizes = zip(*(it.flops_and_bytes() for it in self.sequences()), strict=True)
            return sum(each), sum(sizes)
        # A scale that is one number is an argument, not a tensor to move.
        options = {
            name: it for name, it in self.options.items() if name not in SCALES or np.ndim(it)
        }
        # Every back end does the same work, and this one refuses no problem.
        call = prepare(self.q, self.k, self.v, **{**options, "backend": "reference"})
        flops, size = (
            visibility.flops(call.problem, call.inputs),
            visibility.bytes_moved(call.problem),
        )
        if self.tangents:  # Each product has a tangent on either side.
            return 3 * flops, 2 * size
        if self.grad_out is None:
            return flops, size - self.v.nbytes * np.may_share_memory(self.k, self.v)
        head_size, value_size = self.q.shape[3], self.v.shape[3]
        # Backward has the scores, dQ and dK over one head size, and dP and dV over the other.
        backward = flops // (head_size + value_size) * (3 * head_size + 2 * value_size)
        # It also reads each tensor again, and moves a gradient of the same size.
        return flops + backward, 3 * size


class Runnable(NamedTuple):
    """One library's form of a workload, ready to be checked and timed."""

    call: Callable[[], Any]
    """All that is timed."""
    read: Callable[[Any], NDArray[Any]] = np.asarray
    """Turns what `call` returned into an array shaped as anyattn's result, for checking."""
    borrowed: object = None
    """Keeps alive the arrays that `call` knows only by address."""
    checked: tuple[Workload, Callable[[], Any]] | None = None
    """A call that is checked in place of `call`, and the workload whose result it must give."""
    before_turn: Callable[[], None] = lambda: None
    repeats: int = 1
    """How many times `call` computes the workload."""


def aligned(array: NDArray[Any], dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """A contiguous copy that starts on a cache line, as the frameworks' own tensors do."""
    copy = aligned_memory(array.size, array.dtype if dtype is None else dtype).reshape(array.shape)
    copy[...] = array
    return copy


def aligned_memory(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = count * dtype.itemsize
    if size + _CACHE_LINE > np.iinfo(np.intp).max:
        raise MemoryError
    return np.ndarray(count, dtype, aligned_bytes(size, _CACHE_LINE))
