"""The dense and the variable-length function, each with its packed forms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from anyattn._api import attention, paged_attention, varlen_attention
from anyattn._call.parsing import on_host
from anyattn._core.checks import flag, whole_number
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch.private import assert_async
from anyattn._frameworks.torch.tensors import check_tensor, records_gradients
from anyattn._problem import sequences
from anyattn._problem.options import MAX_OFFSET
from anyattn.integrations.flash_attn._conventions import (
    DENSE,
    PACKED,
    check_qkv,
    require_pages,
    score_options,
    softmax_lse,
    unpacked,
)

_PAGED = ("blocks", "block_size", *DENSE[2:])


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `(batch, seqlen, nheads, headdim)`. k and v may have fewer heads.

    Args:
        causal: Aligns the last query with the last key, as `window_size` and `alibi_slopes` do.
        window_size: The keys seen to the left and to the right. -1 is no bound.
        softcap: Bounds the scores if it is positive.
        deterministic: The backward pass is so whether or not this is set.
        return_attn_probs: Returns `(out, softmax_lse, S_dmask)`. The last is empty, as it is in
            FlashAttention without dropout. With dropout this raises `UnsupportedError`.
    """
    check_qkv(q, k, v, DENSE, DENSE)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    return _result(attention(q, k, v, **options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` within each of the sequences packed as `(total, nheads, headdim)`.

    With `block_table`, k and v are `(num_blocks, page_block_size, nheads, headdim)`, and the
    backward pass raises. Tokens after the last sequence give zeros.
    """
    check_qkv(q, k, v, PACKED, PACKED if block_table is None else _PAGED)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _result(attend_packed(q, k, v, *bounds, block_table, options))


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor | None,
    options: dict[str, Any],
) -> Any:
    """The core's result, where offsets may end early. Later rows are rows that see no key."""
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        check_tensor(name, offsets, ("batch + 1",))
    places = (q, cu_seqlens_q, cu_seqlens_k, q if block_table is None else block_table)
    stays_on_device = all(isinstance(it, Tensor) and it.is_cuda for it in places)
    is_unread = stays_on_device or torch.compiler.is_compiling()
    rows, q_end = q.shape[0], None if is_unread else _end("q", cu_seqlens_q, max_seqlen_q)
    q = _in_use(q, q_end)
    if "q_scale" in options:
        options["q_scale"] = _in_use(options["q_scale"], q_end)
    k_end = None if is_unread else _end("k", cu_seqlens_k, max_seqlen_k)
    if k_end is None:
        cu_seqlens_q, cu_seqlens_k, block_table = _with_fillers(
            q, k, cu_seqlens_q, cu_seqlens_k, block_table
        )
        if isinstance(slopes := options["alibi_slopes"], Tensor) and slopes.dim() == 2:
            options["alibi_slopes"] = pad(slopes, (0, 0, 0, 2))
        for name in ("q_lengths", "kv_lengths"):
            if name in options:
                options[name] = pad(options[name], (0, 2))
    if stays_on_device:
        options["validate"] = False
        _require_offsets(cu_seqlens_q, cu_seqlens_k, k, block_table, options)
    if block_table is None:
        k, v = _in_use(k, k_end), _in_use(v, k_end)
        result = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        lengths, options["q_lengths"] = cu_seqlens_k.diff(), cu_seqlens_q.diff()
        with torch.no_grad():
            result = paged_attention(
                q, k, v, block_table, lengths, cu_seqlens_q=cu_seqlens_q, **options
            )
        result = _without_backward(result, [q, k, v])
    if not (spare := rows - q.shape[0]):
        return result
    out, lse = result if isinstance(result, tuple) else (result, None)
    out = pad(out, (0, 0, 0, 0, 0, spare))
    return out if lse is None else (out, pad(lse, (0, spare), value=-torch.inf))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of `(batch, seqlen, 3, nheads, headdim)`."""
    q, k, v = unpacked("qkv", qkv, DENSE)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v as `(batch, seqlen, 2, nheads, headdim)`."""
    k, v = unpacked("kv", kv, DENSE)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` of `(total, 3, nheads, headdim)`."""
    q, k, v = unpacked("qkv", qkv, PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v as `(total, 2, nheads, headdim)`."""
    k, v = unpacked("kv", kv, PACKED)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def _training_options(dropout_p: Any, deterministic: Any, return_attn_probs: Any) -> dict[str, Any]:
    flag("deterministic", deterministic)
    return_lse = flag("return_attn_probs", return_attn_probs)
    if return_lse and dropout_p:
        raise UnsupportedError(
            "return_attn_probs with dropout asks for the matrix of weights, which anyattn never "
            "stores; anyattn.attention gives the lse alone with return_lse=True"
        )
    return {"dropout_p": dropout_p, "return_lse": return_lse}


def _require_offsets(
    of_q: Tensor, of_k: Tensor, k: Tensor, block_table: Tensor | None, options: dict[str, Any]
) -> None:
    """With their fillers, they end at the number of tokens, unless the keys are paged."""
    if of_q.shape != of_k.shape or (block_table is not None and len(block_table) != len(of_k) - 1):
        return  # The core refuses those.
    offsets = torch.stack((of_q, of_k))
    lengths = offsets.diff()
    assert_async(
        (lengths >= 0) & (offsets[:, :1] == 0),
        "cu_seqlens must start with 0, never decrease, and stay within the tokens",
    )
    for name, room in zip(("q_lengths", "kv_lengths"), lengths, strict=True):
        if (used := options.get(name)) is not None and used.shape == room.shape:
            assert_async((used >= 0) & (used <= room), "seqused must fit its sequence")
    if block_table is not None and block_table.dim() == 2:
        capacity = block_table.shape[1] * k.shape[1]
        assert_async(lengths[1] <= capacity, "cu_seqlens_k must fit the rows of block_table")
        require_pages(block_table, lengths[1], k)


def _end(side: str, cu_seqlens: Tensor, max_seqlen: Any) -> int:
    """Where the last sequence ends."""
    name = f"cu_seqlens_{side}"
    offsets = sequences.offsets(name, on_host(name, cu_seqlens))
    longest = (offsets[1:] - offsets[:-1]).max(initial=0)
    if whole_number(f"max_seqlen_{side}", max_seqlen, 0, MAX_OFFSET) < longest:
        raise InputError(
            f"max_seqlen_{side} must be at least the longest sequence, {longest}; got {max_seqlen}"
        )
    return int(offsets[-1])


def _with_fillers(
    q: Tensor, k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, block_table: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Adds two sequences: the spare queries with no keys, then the spare keys with no queries.

    Those tokens cannot be cut off in a graph or on a GPU, where their number is not known yet.
    """
    q_ends, k_end = cu_seqlens_q.new_full((2,), q.shape[0]), cu_seqlens_k[-1:]
    if block_table is None:
        k_ends = k_end, torch.full_like(k_end, k.shape[0])
    else:
        k_ends, block_table = (k_end, k_end), pad(block_table, (0, 0, 0, 2))
    return torch.cat((cu_seqlens_q, q_ends)), torch.cat((cu_seqlens_k, *k_ends)), block_table


def _in_use(tokens: Tensor, end: int | None) -> Tensor:
    return tokens if end is None or end >= tokens.shape[0] else tokens[:end]


def _result(result: Any) -> Any:
    if not isinstance(result, tuple):
        return result
    return result[0], softmax_lse(result[1]), result[0].new_empty(0)


def _without_backward(result: Any, inputs: list[Tensor]) -> Any:
    """`result`, a tensor or a tuple of them, in the graph of `inputs`, whose backward raises."""
    if not records_gradients(inputs):
        return result
    if isinstance(result, tuple):
        return tuple(_join(each, inputs) for each in result)
    return _join(result, inputs)


@torch.library.custom_op("anyattn::paged_result", mutates_args=())
def _join(result: Tensor, inputs: list[Tensor]) -> Tensor:
    return result.clone()


# An operator, since a compiler traces the backward formula along with the forward pass.
@torch.library.custom_op("anyattn::paged_backward", mutates_args=())
def _refuse(grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise UnsupportedError(
        "flash_attn_varlen_func has no backward pass with block_table; train on packed keys and "
        "values, without it"
    )


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.forms = [(list(each.shape), each.dtype) for each in inputs[1]]


def _backward(ctx: Any, grad: Tensor) -> Any:
    return None, [_refuse(grad, shape, dtype) for shape, dtype in ctx.forms]


_join.register_fake(lambda result, inputs: torch.empty_like(result))
_refuse.register_fake(lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype))
_join.register_autograd(_backward, setup_context=_save)
