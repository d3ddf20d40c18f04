"""FlashAttention 3's Python interface, on any device that anyattn serves.

`num_splits`, `pack_gqa`, `sm_margin`, `scheduler_metadata` and `deterministic` tune its kernels,
and change nothing here.
"""

from __future__ import annotations

from anyattn.integrations import _tensors  # noqa: F401  (First, as it explains a missing PyTorch.)

# isort: split

from typing import Any

import torch
from torch import Tensor

from anyattn._api import attention
from anyattn._api.merging import merge
from anyattn._core.checks import flag, whole_number
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch import uncompiled
from anyattn._frameworks.torch.tensors import check_tensor
from anyattn._problem.options import MAX_OFFSET, Arguments
from anyattn.integrations.flash_attn import _kvcache
from anyattn.integrations.flash_attn._conventions import (
    DENSE,
    PACKED,
    check_qkv,
    score_options,
    sequence_of_tokens,
    split_heads,
    widened,
)
from anyattn.integrations.flash_attn._functions import attend_packed
from anyattn.integrations.flash_attn._kvcache.step import Rotary, Step
from anyattn.integrations.flash_attn.ops.triton.rotary import positions_of, rotated

__version__ = "3.0.0"

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_Descales = tuple[Tensor | None, Tensor | None, Tensor | None]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `(batch, seqlen, nheads, headdim)`. k and v may have fewer heads.

    Args:
        qv: A second query, as wide as v, whose product with the values joins the scores.
        q_descale, k_descale, v_descale: `(batch, nheads_k)`. They multiply float8 inputs, whose
            result is bfloat16, and do not apply to other types.
        attention_chunk: If positive, a query sees only the chunk of this many keys that it is in.
        return_attn_probs: Returns `(out, softmax_lse)`.
    """
    check_qkv(q, k, v, DENSE, DENSE, float8=True)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    options["return_lse"] = flag("return_attn_probs", return_attn_probs)
    scales, finish = _descaling(q, k, None, (q_descale, k_descale, v_descale))
    q, k = _with_qv(q, k, v, qv)
    return finish(attention(q, k, v, **options, **scales))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of q, k and v, stacked or, with `num_heads_q`, joined along the heads."""
    q, k, v = split_heads(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale,
        window_size, attention_chunk, softcap, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` within each of the sequences packed as `(total, nheads, headdim)`.

    `seqused_q` and `seqused_k` shorten the sequences. Queries that are not in use give zeros.
    """
    check_qkv(q, k, v, PACKED, PACKED, float8=True)
    check_tensor("cu_seqlens_q", cu_seqlens_q, ("batch + 1",))
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    options["return_lse"] = flag("return_attn_probs", return_attn_probs)
    if seqused_k is not None:
        options |= {"kv_lengths": seqused_k, "q_lengths": cu_seqlens_q.diff()}
        max_seqlen_k = MAX_OFFSET  # It need cover only the tokens in use.
    if seqused_q is not None:
        options["q_lengths"], max_seqlen_q = seqused_q, MAX_OFFSET
    scales, finish = _descaling(q, k, cu_seqlens_q, (q_descale, k_descale, v_descale))
    bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    q, k = _with_qv(q, k, v, qv)
    return finish(attend_packed(q, k, v, *bounds, None, options | scales))


@uncompiled
@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """FlashAttention 2's function of this name, with float8, chunks and packed tokens.

    Args:
        qv: Raises, since it would take a copy of the cache in each step.
        cu_seqlens_q, cu_seqlens_k_new: With these, q or k and v are `(total, nheads, headdim)`.
        rotary_seqlens: The first rotary positions, if they are not `cache_seqlens`.
        return_softmax_lse: Returns `(out, softmax_lse)` and two empty tensors, in the place of
            split-KV's partial results.
    """
    if qv is not None:
        raise UnsupportedError(
            "qv cannot be used with a KV cache; keep each key and its value side by side in "
            "k_cache, pass a view of it as v_cache, and join qv to q"
        )
    check_qkv(q, k_cache, v_cache, DENSE if cu_seqlens_q is None else PACKED, DENSE, float8=True)
    wants_lse = flag("return_softmax_lse", return_softmax_lse)
    is_in_both = cu_seqlens_q is None and cu_seqlens_k_new is None and rotary_seqlens is None
    if is_in_both and not attention_chunk and q.dtype != torch.float8_e4m3fn:
        result = _kvcache.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
            cache_leftpad, page_table, softmax_scale, causal, window_size, softcap,
            rotary_interleaved, return_softmax_lse=wants_lse,
        )  # fmt: skip
        if wants_lse:
            result[1].masked_fill_(result[1] == torch.inf, -torch.inf)
    else:
        options = _options(
            softmax_scale, causal, window_size, attention_chunk, softcap, cache_leftpad
        )
        if cu_seqlens_q is not None:
            check_tensor("cu_seqlens_q", cu_seqlens_q, ("batch + 1",))
            options |= {"cu_seqlens_q": cu_seqlens_q, "q_lengths": cu_seqlens_q.diff()}
        scales, finish = _descaling(q, k_cache, cu_seqlens_q, (q_descale, k_descale, v_descale))
        call = Arguments(q, k_cache, v_cache, return_lse=wants_lse, **options, **scales)
        is_ordered, rotary = bool(causal or options["window"] or attention_chunk), None
        if rotary_cos is not None or rotary_sin is not None:
            rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, is_ordered)
        places = cache_seqlens, cache_batch_idx, page_table
        step = Step(call, k, v, rotary, *places, cu_seqlens_k_new=cu_seqlens_k_new)
        result = finish(_kvcache.run(_turned(step, rotary_seqlens)))
    return (*result, *result[1].new_empty(2, 0)) if wants_lse else result


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges results over separate keys. Here the heads come last in each lse."""
    check_tensor("out_partial", out_partial, ("num_splits", *DENSE))
    check_tensor("lse_partial", lse_partial, ("num_splits", *DENSE[:3]))
    merged, lse = merge(out_partial, lse_partial.swapaxes(2, 3), layout="bshd")
    if out is not None and out.shape != merged.shape:
        raise InputError(f"out must have shape {tuple(merged.shape)}, got {tuple(out.shape)}")
    merged = merged.to(out_dtype or merged.dtype)
    return merged if out is None else out.copy_(merged), lse.swapaxes(1, 2)


def get_scheduler_metadata(*arguments: Any, **keywords: Any) -> Tensor:
    """Empty, since each call divides its own work."""
    return torch.empty(0, dtype=torch.int32)


def _options(
    scale: Any, causal: Any, window: Any, chunk: Any, softcap: Any, leftpad: Tensor | None = None
) -> dict[str, Any]:
    size = whole_number("attention_chunk", chunk, 0, MAX_OFFSET)

    def is_visible(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, q_pos: Any) -> Any:
        if leftpad is None:
            return kv_idx // size == q_pos // size
        key, query = kv_idx - leftpad[b], q_pos - leftpad[b]
        return (key >= 0) & (key // size == query // size) if size else key >= 0

    options = score_options(scale, causal, window, softcap, None)
    return options | {"mask_mod": is_visible} if size or leftpad is not None else options


def _with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor]:
    if qv is None:
        return q, k
    if q.dtype == torch.float8_e4m3fn:
        raise UnsupportedError("qv cannot be used with float8 inputs")
    check_tensor("qv", qv)
    if qv.shape != (shape := (*q.shape[:-1], v.shape[-1])) or k.shape[:-1] != v.shape[:-1]:
        raise InputError(f"qv must be {shape}, and v have k's tokens; got {tuple(qv.shape)}")
    return torch.cat((q, qv), -1), torch.cat((k, v), -1)


def _descaling(
    q: Tensor, k: Tensor, cu_seqlens_q: Tensor | None, descales: _Descales
) -> tuple[dict[str, Any], Any]:
    """Options for the call, and a function that finishes its result.

    Sequences with different scales may share a page. So k's scale joins q's, and v's comes last.
    """
    if q.dtype != torch.float8_e4m3fn:
        return {}, lambda result: result
    shape = (len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1, k.shape[-2])
    if not shape[1] or q.shape[-2] % shape[1]:
        raise InputError(f"q's {q.shape[-2]} heads must be a multiple of k's {shape[1]}")
    scales = torch.ones(3, *shape, dtype=torch.float32, device=q.device)
    for at, descale in enumerate(descales):
        if descale is not None:
            check_tensor(name := f"{'qkv'[at]}_descale", descale)
            if descale.shape != shape:
                raise InputError(
                    f"{name} must be (batch, nheads_k) = {shape}, got {tuple(descale.shape)}"
                )
            scales[at] = descale
    scales = scales.repeat_interleave(q.shape[-2] // shape[1], 2)[..., None]
    if cu_seqlens_q is None:
        scales = scales[:, :, None]
    else:
        scales = scales[:, sequence_of_tokens(len(q), cu_seqlens_q)]

    def finish(result: Any) -> Any:
        if isinstance(result, tuple):
            return finish(result[0]), result[1]
        return (result * scales[2]).bfloat16()

    return {"q_scale": scales[0] * scales[1]}, finish


def _turned(step: Step, starts: Any) -> Step:
    """The step itself turns only dense tokens of 16 bits or more, at their places in the cache."""
    if (rotary := step.rotary) is None:
        return step
    step.check()
    call, starts = step.attention, step.cache_seqlens if starts is None else starts

    def turn(x: Tensor, cu_seqlens: Any, is_ordered: bool) -> Tensor:
        positions = positions_of(x, starts, cu_seqlens, int(is_ordered))
        turned = rotated(widened(x), rotary.cos, rotary.sin, positions, rotary.is_interleaved)
        return turned.to(x.dtype)

    q = turn(call.q, call.cu_seqlens_q, rotary.is_ordered)
    k = turn(step.k, step.cu_seqlens_k_new, True)
    return step._replace(attention=call._replace(q=q), k=k, rotary=None)
