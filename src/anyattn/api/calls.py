"""The signatures that users see, and the way from a checked call to its result."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

from anyattn.api.inference import infer
from anyattn.api.options import Options, Placement, options_from
from anyattn.api.preparing import Call, prepare_call
from anyattn.backends.protocol import Explanation, Tiles
from anyattn.errors import InputError, UnsupportedError


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: Any = None,
    mask: Any = None,
    kv_lengths: Any = None,
    q_lengths: Any = None,
    mask_mod: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    dropout_p: float = 0.0,
    seed: Any = None,
    layout: str = "bhsd",
    out: Any = None,
    out_dtype: Any = None,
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
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` is true for the keys to keep. `q_idx` is the
            row; a keyword-only parameter `q_pos`, here or in `score_mod`, gets the position.
        softcap: Bounds the scores as `softcap * tanh(score / softcap)`.
        alibi_slopes: `(H,)` or `(B, H)`; `slope * |p - j|` is taken from each score.
        bias: Broadcasts to `(B, H, Sq, Sk)` and is added to the scores.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` gives the score to use.
        sinks: `(H,)`; one more logit for each head, whose value is zero.
        q_scale, k_scale, v_scale: The real value is the stored one times this: a number, or an
            array that broadcasts to the tensor with a last axis of 1.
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
    options = tuple.__new__(Options, (
        scale, causal, window, q_offset, mask, kv_lengths, q_lengths, dropout_p, seed,
        layout, out, out_dtype, return_lse, backend, tiles, validate,
        bias, q_scale, k_scale, v_scale, alibi_slopes, sinks, softcap, score_mod, mask_mod,
    ))  # fmt: skip
    return _attend(q, k, v, options, None)


def varlen_attention(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, **options: Any
) -> Any:
    """`attention` over sequences that are packed end to end, as `(tokens, heads, size)`.

    Sequence b has the queries `cu_seqlens_q[b]:cu_seqlens_q[b + 1]`, and its keys likewise.
    Positions count from each sequence's start, and `lse` is `(heads, tokens)`.
    """
    placement = Placement(cu_seqlens_q, cu_seqlens_k, None, paged=False)
    return _attend(q, k, v, options_from("varlen_attention", _packed(options)), placement)


def paged_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    block_table: Any,
    kv_lengths: Any,
    *,
    cu_seqlens_q: Any = None,
    **options: Any,
) -> Any:
    """`attention` over keys and values in pages of `(pages, page_size, heads, size)`.

    Key j of sequence b is slot `j % page_size` of page `block_table[b, j // page_size]`. q is
    `(B, H, Sq, D)` or follows `layout`. With `cu_seqlens_q` it is packed as `(tokens, H, D)`,
    so that one batch can mix prefill and decode.
    """
    options = (options if cu_seqlens_q is None else _packed(options)) | {"kv_lengths": kv_lengths}
    placement = Placement(cu_seqlens_q, None, block_table, paged=True)
    return _attend(q, k_pages, v_pages, options_from("paged_attention", options), placement)


def explain(q: Any, k: Any, v: Any, **options: Any) -> Explanation:
    """How `attention` would run with these arguments. Nothing is computed or compiled."""
    given, torch = options_from("attention", options), sys.modules.get("torch")
    trains = bool(torch and torch.is_grad_enabled()) and any(
        getattr(each, "requires_grad", False) is True for each in (q, k, v, *given)
    )
    if given.seed is None:  # Drawing one would move the user's generator.
        given = given._replace(seed=0)
    with torch.no_grad() if torch else nullcontext():
        call = prepare_call(q, k, v, given, None, training=trains)
    return call.plan.explain(call.inputs)


def prepare(q: Any, k: Any, v: Any, **options: Any) -> Call:
    """Checks `attention`'s arguments and finds their plan."""
    return prepare_call(q, k, v, options_from("attention", options), None)


def _packed(options: dict[str, Any]) -> dict[str, Any]:
    if str(options.get("layout", "bshd")) != "bshd":
        raise InputError("layout does not apply to packed queries: they are (tokens, heads, size)")
    return options | {"layout": "bshd"}


def _attend(q: Any, k: Any, v: Any, options: Options, placement: Placement | None) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None:
        # torch.compile would rewrite the code below without seeing what the addresses point to.
        if torch.compiler.is_dynamo_compiling():
            return _attend_while_compiling(q, k, v, options, placement)
        if torch._C._is_any_autocast_enabled():
            q, k, v = _pytorch().autocast(q, k, v, options, placement)
        # With dropout a failed try would draw a seed, and checkpointing would replay another one.
        may_draw = type(options.dropout_p) is not float or options.dropout_p
        if may_draw and _pytorch().is_needed(q, k, v, options):
            return _pytorch().attend(q, k, v, options, placement)
    # Trying first spares inference the cost of asking every argument about gradients and tracing.
    try:
        return infer(q, k, v, options, placement)
    except (InputError, UnsupportedError) as error:
        is_unsupported = isinstance(error, UnsupportedError)
        if torch and is_unsupported and _pytorch().is_needed(q, k, v, options):
            layer = _pytorch()
        elif sys.modules.get("jax") and _jax().is_needed(q, k, v, options, placement):
            layer = _jax()
        else:
            raise
    return layer.attend(q, k, v, options, placement)


def _attend_while_compiling(
    q: Any, k: Any, v: Any, options: Options, placement: Placement | None
) -> Any:
    from anyattn.frameworks.torch_compile import call_eagerly

    result = _pytorch().attend_in_graph(q, k, v, options, placement)
    return call_eagerly(_attend, q, k, v, options, placement) if result is None else result


def _pytorch() -> Any:
    import anyattn.api.pytorch as layer

    return layer


def _jax() -> Any:
    import anyattn.api.jax as layer

    return layer
