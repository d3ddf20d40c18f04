"""Each library's form of a case, and the float64 one that judges them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import anyattn
from anyattn.workbench._bench.gpu.cases import GpuCase

Attend = Callable[[Tensor, Tensor, Tensor], Any]


def contenders(case: GpuCase) -> dict[str, Attend]:
    document = _documents(case)
    ours = partial(
        anyattn.attention,
        causal=case.causal,
        window=None if case.window is None else (case.window, 0),
        softcap=case.softcap,
        alibi_slopes=_slopes(case) if case.alibi else None,
        mask_mod=(lambda b, h, i, j: document[i] == document[j]) if case.documents else None,
    )
    if case.group == "variants":
        return {"anyattn": ours, "flex": _flex(case)}
    return {
        "anyattn": ours,
        "flash": partial(_sdpa, case, SDPBackend.FLASH_ATTENTION),
        "cudnn": partial(_sdpa, case, SDPBackend.CUDNN_ATTENTION),
    }


def exact(case: GpuCase, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For the last heads of the case, as many as q has."""
    scores: Tensor = q @ k.mT * case.head_size**-0.5
    keys = torch.arange(case.keys, device=q.device)
    behind = keys[-case.queries :, None] - keys
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if case.alibi:
        scores = scores - _slopes(case)[-q.shape[1] :, None, None].double() * behind
    if case.causal:
        hidden = (behind < 0) | (behind > (case.window or case.keys))
        if case.documents:
            hidden |= _documents(case)[:, None] != _documents(case)
        scores = scores.masked_fill(hidden, -torch.inf)
    return scores.softmax(-1) @ v


def _slopes(case: GpuCase) -> Tensor:
    return torch.exp2(torch.arange(1, case.heads + 1, device="cuda") * -8 / case.heads)


def _documents(case: GpuCase) -> Tensor:
    keys = torch.arange(case.keys, device="cuda", dtype=torch.int32)
    return keys // (case.keys // (case.documents or 1))


def _sdpa(case: GpuCase, backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=case.causal, enable_gqa=case.heads != case.kv_heads
        )


def _flex(case: GpuCase) -> Attend:
    cap, slopes, reach = case.softcap, _slopes(case), case.window or case.keys
    document = _documents(case)

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        near = (j <= i) & (i - j <= reach)
        return near & (document[i] == document[j]) if case.documents else near

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = cap * torch.tanh(score / cap) if cap else score
        return score - slopes[h] * (i - j) if case.alibi else score

    blocks = create_block_mask(mask_mod, None, None, case.queries, case.keys, "cuda")
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, score_mod=score_mod, block_mask=blocks)
