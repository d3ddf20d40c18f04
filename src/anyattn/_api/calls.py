"""The signatures that users see."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from anyattn._api.routing import attend, prepare_as_routed
from anyattn._api.types import (
    AnyArray,
    BlockTable,
    DTypeLike,
    Floats,
    Indices,
    Integers,
    Layout,
    MaskMod,
    Offsets,
    Q,
    ScoreMod,
)
from anyattn._backends.protocol import Explanation, Tiles
from anyattn._call.preparing import Call, prepare_call
from anyattn._core.errors import InputError
from anyattn._problem.options import Arguments

if TYPE_CHECKING:
    from typing_extensions import Unpack


class PagedOptions(TypedDict, total=False):
    scale: float | None
    causal: bool
    window: tuple[int | None, int | None] | None
    softcap: float | None
    dropout_p: float
    layout: Layout
    backend: str | None
    tiles: Tiles | None
    validate: bool
    q_offset: Integers | None
    mask: AnyArray | None
    q_lengths: Integers | None
    kv_indices: Indices | None
    mask_mod: MaskMod | None
    alibi_slopes: Floats | None
    bias: Floats | None
    score_mod: ScoreMod | None
    sinks: Floats | None
    q_scale: Floats | None
    k_scale: Floats | None
    v_scale: Floats | None
    seed: int | AnyArray | None
    out: AnyArray | None
    out_dtype: DTypeLike | None


class Options(PagedOptions, total=False):
    kv_lengths: Integers | None


@overload
def attention(
    q: Q,
    k: AnyArray,
    v: AnyArray,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Q: ...
@overload
def attention(
    q: Q, k: AnyArray, v: AnyArray, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[Q, Q]: ...
@overload
def attention(
    q: Q, k: AnyArray, v: AnyArray, *, return_lse: bool, **options: Unpack[Options]
) -> Q | tuple[Q, Q]: ...
def attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: Integers | None = None,
    mask: AnyArray | None = None,
    kv_lengths: Integers | None = None,
    q_lengths: Integers | None = None,
    kv_indices: Indices | None = None,
    mask_mod: MaskMod | None = None,
    softcap: float | None = None,
    alibi_slopes: Floats | None = None,
    bias: Floats | None = None,
    score_mod: ScoreMod | None = None,
    sinks: Floats | None = None,
    q_scale: Floats | None = None,
    k_scale: Floats | None = None,
    v_scale: Floats | None = None,
    dropout_p: float = 0.0,
    seed: int | AnyArray | None = None,
    layout: Layout = "bhsd",
    out: AnyArray | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    tiles: Tiles | None = None,
    validate: bool = True,
) -> Any:
    """Exact attention, `softmax(scale * q k^T + mask) v`, in memory linear in the lengths.

    Query row i stands at position `p = i + q_offset`. A row that sees no key gives zeros.

    Args:
        q, k, v: `(B, H, S, D)`, `(H, S, D)` or `(S, D)` NumPy, PyTorch, JAX or DLPack arrays with
            any strides. q's heads are a multiple of k's and v's; v may have its own head size.
        scale: Multiplies the scores. The default is `1 / sqrt(D)`.
        causal: Hides keys `j > p`.
        window: `(left, right)` keeps keys `p - left <= j <= p + right`; None is no bound.
        q_offset: An int, or one for each batch entry. The default, `kv_lengths - q_lengths`,
            aligns the last query with the last key; 0 aligns the first with the first.
        mask: Broadcasts to `(B, H, Sq, Sk)`. True keeps a key; floats are added to the scores.
        kv_lengths: The number of keys in use in each batch entry.
        q_lengths: The same for the queries. Later rows give zeros and have no gradient.
        kv_indices: Broadcasts to `(B, Hkv, Sq, K)`. Each query sees only the keys listed for it,
            each once, and -1 is an unused entry. Cost follows K, not Sk. It has no backward pass.
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` is true for the keys to keep. `q_idx` is the
            row; a keyword-only parameter `q_pos`, here or in `score_mod`, gets the position.
        softcap: Bounds the scores as `softcap * tanh(score / softcap)`.
        alibi_slopes: `(H,)` or `(B, H)`; `slope * |p - j|` is taken from each score.
        bias: Broadcasts to `(B, H, Sq, Sk)` and is added to the scores.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` gives the score to use.
        sinks: `(H,)`; one more logit for each head, whose value is zero.
        q_scale, k_scale, v_scale: The real value is the stored one times this: a number, or an
            array that broadcasts to the tensor with a last axis of 1. Those of k and v may
            instead be per channel, with the tensor's last axis and 1 along the tokens.
        dropout_p: The chance that a weight is dropped; the others grow by `1 / (1 - dropout_p)`.
        seed: Fixes dropout's pattern. The default is drawn from the generator of q's framework.
            Under a JAX transformation there is none, so pass a key or an integer.
        layout: "bhsd", or "bshd" for `(B, S, H, D)`.
        out: An array to write the result into.
        out_dtype: The result's type, if not q's.
        return_lse: Also return the log of the softmax denominator, `(B, H, Sq)`.
        backend: "cpu", "triton", "webgpu", "iree", or "reference" for plain float64. The default
            follows q's device.
        tiles: Overrides the planner's block sizes.
        validate: False leaves lengths, offsets, page numbers and table indices that are on a GPU
            unchecked, so that the call never waits for it. The kernels clamp them instead.

    Returns:
        An array of q's kind, or `(out, lse)`.
    """
    # In the order of `Arguments`, which a warm call has no time to construct.
    return attend((
        q, k, v, mask, bias, sinks, alibi_slopes, q_scale, k_scale, v_scale,
        q_offset, q_lengths, kv_lengths, None, None, None, kv_indices, scale, softcap, dropout_p,
        seed, causal, window, score_mod, mask_mod, layout, out, return_lse, validate,
        out_dtype, backend, tiles,
    ))  # fmt: skip


_KEYWORDS = {
    name: parameter
    for name, parameter in inspect.signature(attention).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}
_KNOWN_KEYWORDS = frozenset(_KEYWORDS)


@overload
def varlen_attention(
    q: Q,
    k: AnyArray,
    v: AnyArray,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Q: ...
@overload
def varlen_attention(
    q: Q,
    k: AnyArray,
    v: AnyArray,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    *,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Q, Q]: ...
@overload
def varlen_attention(
    q: Q,
    k: AnyArray,
    v: AnyArray,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    *,
    return_lse: bool,
    **options: Unpack[Options],
) -> Q | tuple[Q, Q]: ...
def varlen_attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    **options: Any,
) -> Any:
    """`attention` over sequences that are packed end to end, as `(tokens, heads, size)`.

    Sequence b has the queries `cu_seqlens_q[b]:cu_seqlens_q[b + 1]`, and its keys likewise.
    Positions count from each sequence's start, and `lse` is `(heads, tokens)`.
    """
    check_keywords("varlen_attention", options)
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise _missing("cu_seqlens_q" if cu_seqlens_q is None else "cu_seqlens_k")
    return attend(
        Arguments(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **_packed(options))
    )


@overload
def paged_attention(
    q: Q,
    k_pages: AnyArray,
    v_pages: AnyArray,
    block_table: BlockTable,
    kv_lengths: Integers,
    *,
    cu_seqlens_q: Offsets | None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[PagedOptions],
) -> Q: ...
@overload
def paged_attention(
    q: Q,
    k_pages: AnyArray,
    v_pages: AnyArray,
    block_table: BlockTable,
    kv_lengths: Integers,
    *,
    cu_seqlens_q: Offsets | None = None,
    return_lse: Literal[True],
    **options: Unpack[PagedOptions],
) -> tuple[Q, Q]: ...
@overload
def paged_attention(
    q: Q,
    k_pages: AnyArray,
    v_pages: AnyArray,
    block_table: BlockTable,
    kv_lengths: Integers,
    *,
    cu_seqlens_q: Offsets | None = None,
    return_lse: bool,
    **options: Unpack[PagedOptions],
) -> Q | tuple[Q, Q]: ...
def paged_attention(
    q: AnyArray,
    k_pages: AnyArray,
    v_pages: AnyArray,
    block_table: BlockTable,
    kv_lengths: Integers,
    *,
    cu_seqlens_q: Offsets | None = None,
    **options: Any,
) -> Any:
    """`attention` over keys and values in pages of `(pages, page_size, heads, size)`.

    Key j of sequence b is slot `j % page_size` of page `block_table[b, j // page_size]`. q is
    `(B, H, Sq, D)` or follows `layout`. With `cu_seqlens_q` it is packed as `(tokens, H, D)`,
    so that one batch can mix prefill and decode.
    """
    check_keywords("paged_attention", options)
    if block_table is None:
        raise _missing("block_table")
    if cu_seqlens_q is not None:
        options = _packed(options) | {"cu_seqlens_q": cu_seqlens_q}
    return attend(
        Arguments(q, k_pages, v_pages, block_table=block_table, kv_lengths=kv_lengths, **options)
    )


def explain(
    q: AnyArray, k: AnyArray, v: AnyArray, *, return_lse: bool = False, **options: Unpack[Options]
) -> Explanation:
    """How `attention` would run with these arguments. No kernel is compiled or run."""
    check_keywords("attention", options)
    given = Arguments(q, k, v, return_lse=return_lse, **options)
    if given.seed is None:  # Drawing one would move the user's generator.
        given = given._replace(seed=0)
    call = prepare_as_routed(given)
    return call.plan.explain(call.inputs)


def prepare(q: Any, k: Any, v: Any, **options: Any) -> Call:
    """Checks `attention`'s arguments and finds their plan."""
    check_keywords("attention", options)
    return prepare_call(Arguments(q, k, v, **options))


def check_keywords(function: str, keywords: Any) -> None:
    for keyword in keywords:
        if keyword not in _KNOWN_KEYWORDS:
            raise TypeError(f"{function}() got an unexpected keyword argument {keyword!r}")


def _missing(name: str) -> InputError:
    return InputError(f"{name} must hold integers, got None")


def _packed(options: dict[str, Any]) -> dict[str, Any]:
    if str(options.get("layout", "bshd")) != "bshd":
        raise InputError("layout does not apply to packed queries: they are (tokens, heads, size)")
    return options | {"layout": "bshd"}


def _spell_out_options(function: Any, *without: str) -> None:
    """Has `help` and notebooks show `attention`'s keywords in the place of `**options`."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    others = [it for name, it in _KEYWORDS.items() if name not in (*signature.parameters, *without)]
    function.__signature__ = signature.replace(parameters=[*own, *others])


_spell_out_options(varlen_attention, "layout")
_spell_out_options(paged_attention)
_spell_out_options(explain)
