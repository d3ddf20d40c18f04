"""A call as ONNX's `Attention`, for `torch.onnx.export`. Positions become a dense mask there."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from anyattn._core import checks
from anyattn._core.errors import UnsupportedError
from anyattn._problem.visibility import reach_rules

_EXPORTED = {
    "q", "k", "v", "mask", "bias", "alibi_slopes", "q_offset", "q_lengths", "kv_lengths", "scale",
    "softcap", "causal", "window", "layout", "backend", "tiles", "validate",
}  # fmt: skip


def attend(given: dict[str, Any]) -> Tensor:
    for name, value in given.items():
        if name not in _EXPORTED and not (name == "seed" or (name == "dropout_p" and value == 0)):
            raise UnsupportedError(f"{name} cannot be exported, since ONNX's Attention lacks it")
    rank, dtype = given["q"].dim(), given["q"].dtype
    by_token = given.get("layout") == "bshd" and rank > 2
    q, k, v = (given[name].to(dtype)[(None,) * (4 - rank)] for name in "qkv")
    if by_token:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    offset = given.get("q_offset")
    is_top_left = given.get("causal", False) and isinstance(offset, int) and offset == 0
    terms = _terms(given, q, k)
    is_causal = is_top_left and len(terms) == 1
    mask = None
    if terms and not is_causal:
        # Runtimes differ on a row with no key, and need the last two axes in full.
        mask = reduce(torch.add, terms)
        mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, q.shape[2], k.shape[2])
        is_empty = mask.amax(-1, keepdim=True) == -torch.inf
        mask = mask.masked_fill(is_empty, 0)
    scale = given.get("scale")
    if scale is not None and scale <= 0:  # ONNX takes its square root.
        q, scale = q * scale, 1.0
    options: dict[str, Any] = {"attn_mask": mask, "is_causal": is_causal, "scale": scale}
    if "softcap" in given:
        out = torch.onnx.ops.attention(q, k, v, softcap=given["softcap"], **options)[0]
    else:  # The exporter writes this as Attention too, and as its parts before opset 23.
        is_grouped = bool(q.shape[1] != k.shape[1])
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, enable_gqa=is_grouped, **options
        )
    if mask is not None:
        out = out.masked_fill(is_empty, 0)
    return (out.transpose(1, 2) if by_token else out)[(0,) * (4 - rank)]


def _terms(given: dict[str, Any], q: Tensor, k: Tensor) -> list[Tensor]:
    """What each rule adds to the scores."""

    def per_batch(name: str, default: Any) -> Any:
        value = given.get(name, default)
        if isinstance(value, (int, torch.SymInt)):
            return value
        return torch.as_tensor(value, device=q.device).reshape(-1, 1, 1, 1)

    i = torch.arange(q.shape[2], device=q.device)[:, None]
    j = torch.arange(k.shape[2], device=q.device)
    queries, keys = per_batch("q_lengths", q.shape[2]), per_batch("kv_lengths", k.shape[2])
    positions = i + per_batch("q_offset", keys - queries)
    window = checks.window(given["window"]) if "window" in given else None
    terms = [torch.as_tensor(given[x], device=q.device) for x in ("mask", "bias") if x in given]
    terms += reach_rules(j, positions, given.get("causal", False), window)
    if "q_lengths" in given:
        terms.append(i < queries)
    if "kv_lengths" in given:
        terms.append(j < keys)
    if "alibi_slopes" in given:
        slopes = torch.as_tensor(given["alibi_slopes"], device=q.device)
        terms.append(-slopes[..., None, None] * (positions - j).abs())
    return [
        (torch.where(term, 0.0, -torch.inf) if term.dtype == torch.bool else term).to(q.dtype)
        for term in terms
    ]
