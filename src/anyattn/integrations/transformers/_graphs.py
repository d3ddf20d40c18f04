"""What takes the place of reading values under `torch.compile` and `torch.export`."""

from __future__ import annotations

from typing import Any

import torch

from anyattn._frameworks.torch.operands import EncodedFunctions, encode_mask_mod
from anyattn._frameworks.torch.private import version_of
from anyattn._frameworks.torch.subclasses import is_fake
from anyattn.integrations.transformers._visibility import MaskFunction, Visibility


def is_traced(tensor: Any = None) -> bool:
    return torch.compiler.is_compiling() or is_fake(tensor)


def same_ids(q_ids: torch.Tensor, k_ids: torch.Tensor) -> MaskFunction:
    return lambda b, h, q_idx, kv_idx: q_ids[b, q_idx] == k_ids[b, kv_idx]


_SAME_IDS = encode_mask_mod(same_ids(torch.eye(2).long(), torch.eye(2).long()))


class SameIds(EncodedFunctions):
    """`same_ids` of two int64 tables, traced beforehand so that a graph can hold it."""

    def __init__(self, q_ids: torch.Tensor, k_ids: torch.Tensor) -> None:
        self.text, self.tables = _SAME_IDS, [q_ids, k_ids]

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return same_ids(*self.tables)(b, h, q_idx, kv_idx)


# A graph cannot make a `DeferredMask`. Its mask is the additive tensor itself, with the structure
# as an attribute. If nothing else reads the tensor, the compiler removes it as dead code.


def attach(visibility: Visibility, additive: Any) -> torch.Tensor:
    _stamp(additive)
    additive.anyattn_visibility = visibility
    return additive  # type: ignore[no-any-return]


def visibility_of(mask: torch.Tensor, batch: int, queries: int, keys: int) -> Visibility:
    """For any mask that is an ordinary tensor."""
    attached: Visibility | None = getattr(mask, "anyattn_visibility", None)
    if attached is None:
        return Visibility(mask)
    if mask.shape == (batch, 1, queries, keys) and _one_if_unedited(mask).shape[0]:
        return attached
    # The kernel skips only what is infinitely far down.
    return Visibility(mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf))


# Dynamo hides a tensor's version, but runs these two on its fake tensors, and knows the shape of
# their results. A tensor that enters from another graph has no stamp, and so counts as edited.


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _stamp(mask: Any) -> None:
    mask.anyattn_version = version_of(mask)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _one_if_unedited(mask: torch.Tensor) -> torch.Tensor:
    version = getattr(mask, "anyattn_version", None)
    return torch.empty(int(version is not None and version == version_of(mask)))
