"""Stands in for `torch.nn.attention.flex_attention`: change the import, and Flex code runs.

It needs no `torch.compile`, and trains on a CPU too.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from anyattn.integrations import _tensors  # noqa: F401  It says how to install PyTorch.

# isort: split
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

import anyattn
from anyattn._core.errors import InputError
from anyattn._frameworks.torch.tensors import check_tensor

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]

_Mod = Callable[..., Any]
_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_PARTIAL, _FULL = 1, 2
_ANY_LENGTH = 1 << 30
"""PyTorch's size of block for a mask that serves all lengths."""


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """PyTorch's `flex_attention`, on tensors shaped `(B, H, S, D)`.

    `kernel_options` tune PyTorch's own kernels, and so change nothing here.
    """
    _check(query, key, value, block_mask, enable_gqa=enable_gqa)
    if return_lse and return_aux is not None:
        raise InputError("give either return_lse or return_aux, and not both")
    if len(key) == 1:  # One cache may serve the whole batch, as in paged attention.
        key, value = (x.expand(len(query), -1, -1, -1) for x in (key, value))
    wants_lse = return_lse or (return_aux is not None and (return_aux.lse or return_aux.max_scores))
    mask_mod = None if block_mask is None else _mask_mod_of(block_mask)
    options: dict[str, Any] = {"scale": scale, "mask_mod": mask_mod}
    if mask_mod is not None or score_mod is not None:
        options["q_offset"] = 0  # Flex knows rows, and no positions.

    # The result has the query's layout, which code may rely on to view it.
    heads = 2 if query.stride(1) < query.stride(2) else 1
    found: Any = anyattn.attention(
        *(x.transpose(1, heads) for x in (query, key, value)),
        score_mod=score_mod,
        layout="bshd" if heads == 2 else "bhsd",
        return_lse=bool(wants_lse),
        **options,
    )
    out, lse = found if wants_lse else (found, None)
    out = out.transpose(1, heads)
    if return_aux is None:
        return (out, lse) if return_lse else out
    largest = _max_scores(query, key, score_mod, options, lse) if return_aux.max_scores else None
    return out, AuxOutput(lse=lse if return_aux.lse else None, max_scores=largest)


def _check(query: Any, key: Any, value: Any, block_mask: Any, *, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor, ("batch", "heads", "tokens", "head size"))
        if not tensor.is_floating_point():
            raise InputError(f"{name} must be floating, got dtype {tensor.dtype}")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise InputError(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}; pass enable_gqa=True"
        )
    if block_mask is None:
        return
    if not isinstance(block_mask, BlockMask):
        raise InputError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    lengths, made_for = (query.shape[2], key.shape[2]), tuple(block_mask.seq_lengths)
    if lengths != made_for and min(block_mask.BLOCK_SIZE) != _ANY_LENGTH:
        raise InputError(
            f"block_mask was created for the lengths {made_for}, and query and key have {lengths}; "
            "create a new one, or crop it with block_mask._adjust(q_len, kv_len)"
        )


@torch.no_grad()
def _max_scores(
    query: Tensor, key: Tensor, score_mod: _Mod | None, options: Any, lse: Any
) -> Tensor:
    """By a second pass: the log-sum-exp of scores that are magnified enough is their maximum."""
    gain = 2.0**80 if query.dtype == torch.float64 else 2.0**40

    def magnified(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        zero = torch.zeros_like(score)
        modified = score if score_mod is None else score_mod(score, b, h, q_idx, kv_idx)
        return (zero + modified) * gain

    found: tuple[Tensor, Tensor]
    found = anyattn.attention(
        query, key, key[..., :1], score_mod=magnified, return_lse=True, **options
    )
    # Scores such as `finfo.min` overflow when magnified, and are large enough as they are.
    return torch.where(lse.abs() > 2.0**60, lse, found[1] / gain)


def _mask_mod_of(block_mask: BlockMask) -> _Mod | None:
    """As in PyTorch's kernels, only listed blocks are seen, and `mask_mod` acts on partial ones."""
    mask_mod = block_mask.mask_mod
    if isinstance(block_mask, _LazyBlockMask) and block_mask.is_only_its_function:
        return None if mask_mod is noop_mask else mask_mod
    states, (height, width) = _block_states(block_mask), block_mask.BLOCK_SIZE
    batch, heads = states.shape[:2]

    def keeps(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        state = states[b % batch, h % heads, q_idx // height, kv_idx // width]
        if mask_mod is noop_mask:
            return state >= _PARTIAL
        return (state == _FULL) | ((state == _PARTIAL) & mask_mod(b, h, q_idx, kv_idx))

    return keeps


def _block_states(block_mask: BlockMask) -> Tensor:
    """A byte for each block. It is made on each call, since the lists may be changed in place."""
    counts, indices, full_counts, full_indices = (getattr(block_mask, name) for name in _LISTS)
    columns = -(-block_mask.seq_lengths[1] // block_mask.BLOCK_SIZE[1])

    def listed(counts: Tensor, indices: Tensor, state: int) -> Tensor:
        is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        places = torch.where(is_used, indices, columns).clamp(max=columns).long()
        states = places.new_zeros((*places.shape[:-1], columns + 1), dtype=torch.uint8)
        return states.scatter(-1, places, state)[..., :columns]

    states = listed(counts, indices, _PARTIAL)
    if full_counts is not None:
        states = torch.maximum(states, listed(full_counts, full_indices, _FULL))
    return states[(None,) * (4 - states.dim())]


def create_block_mask(
    mask_mod: _Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """A `BlockMask` that costs nothing to make, because the kernels find the hidden blocks.

    Its lists of blocks are computed only if they are read, as by `sparsity()` or by slicing.
    """
    if not callable(mask_mod):
        raise InputError(f"mask_mod must be a function, got {type(mask_mod).__name__}")
    sizes = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else tuple(BLOCK_SIZE)
    if len(sizes) != 2 or min(sizes) < 1:
        raise InputError(f"BLOCK_SIZE must be one or two positive integers, got {BLOCK_SIZE}")
    shape = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    return _LazyBlockMask(mask_mod, shape, sizes, device, separate_full_blocks)


class _LazyBlockMask(BlockMask):
    from_kv_blocks = BlockMask.from_kv_blocks  # type: ignore[assignment]

    def __init__(
        self, mask_mod: _Mod, shape: tuple[int, ...], sizes: Any, device: Any, separates: bool
    ) -> None:
        self.mask_mod = self._made_from = mask_mod
        self.seq_lengths, self.BLOCK_SIZE = (shape[2], shape[3]), sizes
        self._shape, self._device, self._separates = shape, device, separates
        self.is_only_its_function = True
        """Until someone replaces its function, or has the chance to change its lists."""

    def __setattr__(self, name: str, value: Any) -> None:
        # A flag, because `torch.compile` does not notice new keys in `__dict__`.
        if name in (*_LISTS, "mask_mod"):
            super().__setattr__("is_only_its_function", False)
        super().__setattr__(name, value)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._shape[:2], *self.seq_lengths)

    def to(self, device: Any) -> BlockMask:
        if not self.is_only_its_function:
            return super().to(device)
        return _LazyBlockMask(self.mask_mod, self._shape, self.BLOCK_SIZE, device, self._separates)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("kv_", "q_", "full_", "dq_")) or "q_indices" in vars(self):
            raise AttributeError(name)
        vars(self).update(vars(self._listed()) | vars(self), is_only_its_function=False)
        return getattr(self, name)

    def _listed(self) -> BlockMask:
        """One row of blocks at a time, so that no value is held for every score."""
        (batch, heads, queries, keys), height = self._shape, self.BLOCK_SIZE[0]
        create = partial(theirs.create_block_mask, device=self._device, BLOCK_SIZE=self.BLOCK_SIZE)
        if not self._separates:  # Older releases have no such option.
            create = partial(create, separate_full_blocks=False)

        def row_from(first: int) -> BlockMask:
            def shifted(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
                return self._made_from(b, h, q_idx + first, kv_idx)

            return create(shifted, batch, heads, min(height, queries - first), keys)

        rows = [row_from(first) for first in range(0, max(queries, 1), height)]
        names = _LISTS if self._separates else _LISTS[:2]
        lists: Any = {name: torch.cat([getattr(row, name) for row in rows], 2) for name in names}
        return BlockMask.from_kv_blocks(
            **lists, BLOCK_SIZE=self.BLOCK_SIZE, seq_lengths=(queries, keys)
        )
