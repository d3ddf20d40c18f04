"""Makes the data and the options of a case, plain or in one of its variants."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyattn
from anyattn import masks
from anyattn._api.quantising import quantise
from anyattn._core.dtypes import QUANTISED
from anyattn._problem.cases import CACHE_DTYPES, Case
from anyattn.workbench._bench.workload import PAGE_SIZE, SCALES, Workload, aligned, aligned_memory

# A larger array repeats its values. The period is a prime, so no two nearby rows are alike.
_PERIOD = 2_097_143
_SOFTCAP = 30.0
_DOCUMENTS = 8
_CHOSEN_KEYS = 2048
_OWN_TOKENS = 64
_BLOCK_DENSITY = 0.1
# Lengths of prompts and passages are roughly log-normal: mostly short, with a long tail.
_MEDIAN_LENGTH = 100
_LOG_LENGTH_DEVIATION = 1.0


def make_workload(case: Case) -> Workload:
    """Normal inputs, the same on every run."""
    workload = _plain(case)
    if case.training:
        shape = (case.batch, case.heads, case.queries, case.value_size)
        grad_out = np.random.default_rng(1).standard_normal(shape, np.float32)
        workload = replace(
            workload, device=case.device or "cpu", grad_out=aligned(grad_out, workload.q.dtype)
        )
    return VARIANTS[case.variant](workload) if case.variant else workload


def _plain(case: Case) -> Workload:
    random = np.random.default_rng(0)
    options: dict[str, Any] = {}

    def normal(name: str, heads: int, length: int, size: int, deviation: float) -> NDArray[Any]:
        count = case.batch * heads * length * size
        values = random.standard_normal(min(count, _PERIOD), np.float32) * np.float32(deviation)
        if case.dtype in QUANTISED:
            stored, scale = quantise(values[None], case.dtype.name, per="tensor")
            values, options[f"{name}_scale"] = stored[0], scale.item()
        values = values.astype(case.dtype.numpy, copy=False)
        memory = aligned_memory(count, values.dtype)
        for start in range(0, count, _PERIOD):
            memory[start : start + _PERIOD] = values[: count - start]
        if case.strided:
            return memory.reshape(case.batch, length, heads, size).swapaxes(1, 2)
        return memory.reshape(case.batch, heads, length, size)

    q = normal("q", case.heads, case.queries, case.head_size, case.score_deviation)
    k = normal("k", case.kv_heads, case.keys, case.head_size, 1)
    v = normal("v", case.kv_heads, case.keys, case.value_size, 1)
    if case.causal:
        options["causal"] = True
    if case.window:
        options["window"] = case.window
    if case.dropout_p:
        options |= {"dropout_p": case.dropout_p, "seed": 0}
    if case.shortest_padded is not None:
        lengths = random.integers(case.shortest_padded, case.keys + 1, (case.batch, 1, 1, 1))
        options["mask"] = aligned(np.repeat(np.arange(case.keys) < lengths, case.queries, axis=2))
    return Workload(
        q,
        k,
        v,
        options,
        device=case.device,
        score_deviation=case.score_deviation,
        layers=case.layers,
    )


def _beside(plain: Workload, form: str = "attention") -> Workload:
    return replace(plain, plain=replace(plain, form=form))


def _softcap(plain: Workload) -> Workload:
    return _beside(plain).with_options(softcap=_SOFTCAP)


def _slopes(plain: Workload) -> NDArray[np.float32]:
    heads = plain.q.shape[1]
    return np.asarray(np.exp2(-8 * np.arange(1, heads + 1) / heads), np.float32)


def _documents(plain: Workload) -> Workload:
    """Uneven lengths, so that their edges do not fall on those of any library's blocks."""
    tokens = plain.k.shape[2]
    ends = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, _DOCUMENTS))
    ids = np.searchsorted(ends / ends[-1] * tokens, np.arange(tokens)).astype(np.int32)
    return replace(_beside(plain), document_ids=ids).with_options(mask_mod=masks.documents(ids))


def _packed(plain: Workload) -> Workload:
    tokens = plain.q.shape[2]
    lengths = np.random.default_rng(0).lognormal(
        np.log(_MEDIAN_LENGTH), _LOG_LENGTH_DEVIATION, tokens
    )
    ends = np.cumsum(np.ceil(lengths), dtype=np.int64)
    offsets = np.array([0, *ends[ends < tokens], tokens], np.int64)
    q, k, v = (aligned(array[0].swapaxes(0, 1)) for array in (plain.q, plain.k, plain.v))
    return replace(plain, q=q, k=k, v=v).with_options(cu_seqlens_q=offsets, cu_seqlens_k=offsets)


def _window_as_mask_mod(plain: Workload) -> Workload:
    left, right = plain.options["window"]
    options = {"mask_mod": lambda b, h, i, j: (j >= i - left) & (j <= i + right)}
    return replace(_beside(plain, "window="), options=options)


def _block_sparse(size: int, plain: Workload) -> Workload:
    """Each head has its own random blocks."""
    shape = (plain.q.shape[1], *(-(-it.shape[2] // size) for it in (plain.q, plain.k)))
    blocks = anyattn.table(np.random.default_rng(0).random(shape) < _BLOCK_DENSITY)
    options = {"mask_mod": lambda b, h, i, j: blocks[h, i // size, j // size]}
    return _beside(plain, "every block").with_options(**options)


def _learned_bias(plain: Workload) -> Workload:
    shape = (plain.q.shape[1], plain.q.shape[2] + plain.k.shape[2])
    table = np.random.default_rng(2).standard_normal(shape, np.float32)
    frozen = replace(plain, relative_bias=table, device=plain.device or "cpu")
    return replace(_beside(frozen, "frozen table"), learns_bias=True)


def _through_drop_in(whose: str, plain: Workload) -> Workload:
    return replace(plain, block_mask=whose, device=plain.device or "cpu", form="flex_attention")


def _paged(plain: Workload) -> Workload:
    batch, heads, keys, _ = plain.k.shape
    order = np.random.default_rng(0).permutation(batch * -(-keys // PAGE_SIZE))

    def shuffled_pages(array: NDArray[Any]) -> NDArray[Any]:
        whole = np.pad(array.swapaxes(1, 2), [(0, 0), (0, -keys % PAGE_SIZE), (0, 0), (0, 0)])
        return aligned(whole.reshape(len(order), PAGE_SIZE, heads, -1)[order])

    k, v = shuffled_pages(plain.k), shuffled_pages(plain.v)
    scales = {it: shuffled_pages(plain.options[it]) for it in SCALES[1:] if it in plain.options}
    table = np.argsort(order).reshape(batch, -1).astype(np.int32)
    lengths = plain.options.get("kv_lengths", np.full(batch, keys, np.int32))
    # The entries past a sequence's end repeat a page, and so count as no bytes.
    table = np.where(np.arange(0, keys, PAGE_SIZE) < lengths[:, None], table, table[:, :1])
    paged = replace(_beside(plain, "contiguous"), k=k, v=v)
    return paged.with_options(block_table=table, kv_lengths=lengths, **scales)


def _ragged(plain: Workload) -> Workload:
    """From an eighth of the keys to all of them."""
    batch, _, keys, _ = plain.k.shape
    lengths = np.random.default_rng(0).integers(keys // 8, keys, batch, np.int32, endpoint=True)
    return plain.with_options(kv_lengths=np.maximum(lengths, plain.q.shape[2]))


def _latent(plain: Workload) -> Workload:
    """MLA: V is the first columns of K."""
    scales = {"v_scale": plain.options["k_scale"]} if "k_scale" in plain.options else {}
    return replace(plain, v=plain.k[..., : plain.v.shape[3]], plain=None).with_options(**scales)


def _shared_prefix(plain: Workload) -> Workload:
    """All but the last tokens are the first sequence's. The plain call has copies of them."""
    shared = max(plain.k.shape[2] - _OWN_TOKENS, 0) // PAGE_SIZE
    for array in (plain.k, plain.v):
        array[1:, :, : shared * PAGE_SIZE] = array[:1, :, : shared * PAGE_SIZE]
    copies = _paged(plain)
    table = copies.options["block_table"].copy()
    table[1:, :shared] = table[0, :shared]
    return _beside(copies, "separate copies").with_options(block_table=table)


def _chosen_keys(plain: Workload) -> Workload:
    """Scattered keys in no order, as a top-k leaves them, and others for each KV head."""
    (batch, kv_heads, keys, _), queries = plain.k.shape, plain.q.shape[2]
    every_key = np.broadcast_to(np.arange(keys, dtype=np.int32), (batch, kv_heads, queries, keys))
    lists = np.random.default_rng(0).permuted(every_key, axis=3)[..., :_CHOSEN_KEYS]
    return _beside(plain, "every key").with_options(kv_indices=aligned(lists))


def _quantised(plain: Workload, dtype: str = "int8") -> Workload:
    (k, k_scale), (v, v_scale) = quantise(plain.k, dtype), quantise(plain.v, dtype)
    narrow = replace(_beside(plain, plain.k.dtype.name), k=aligned(k), v=aligned(v))
    return narrow.with_options(k_scale=k_scale, v_scale=v_scale)


def _jvp(plain: Workload) -> Workload:
    random, arrays = np.random.default_rng(1), (plain.q, plain.k, plain.v)
    tangents = (aligned(random.standard_normal(it.shape, np.float32), it.dtype) for it in arrays)
    forward = replace(plain, device=plain.device or "cpu")
    return replace(_beside(forward, "forward pass"), tangents=tuple(tangents), form="jvp")


def _appended(what: str, plain: Workload) -> Workload:
    return replace(_beside(plain), appends=what, form="flash_attn_with_kvcache")


def _int8_prompt(plain: Workload) -> Workload:
    copy = replace(plain, appends="copy", form="copy")
    return replace(_quantised(plain), appends="prompt", form="append_to_pages", plain=copy)


VARIANTS: dict[str, Callable[[Workload], Workload]] = {
    "softcap": _softcap,
    "alibi": lambda plain: _beside(plain).with_options(alibi_slopes=_slopes(plain)),
    "softcap-alibi": lambda plain: _softcap(plain).with_options(alibi_slopes=_slopes(plain)),
    "documents": _documents,
    "packed": _packed,
    "mask_mod": _window_as_mask_mod,
    "blocks-32": partial(_block_sparse, 32),
    "blocks-16": partial(_block_sparse, 16),
    "learned-bias": _learned_bias,
    "drop-in": partial(_through_drop_in, "our"),
    "drop-in-lists": partial(_through_drop_in, "PyTorch's"),
    "paged": _paged,
    "shared-prefix": _shared_prefix,
    "int8": _quantised,
    "float8": partial(_quantised, dtype=CACHE_DTYPES["float8"].name),
    "paged-int8": lambda plain: _paged(_quantised(plain)),
    "ragged": lambda plain: _paged(_ragged(plain)),
    "ragged-int8": lambda plain: _paged(_ragged(_quantised(plain))),
    "mla": _latent,
    "mla-int8": lambda plain: _latent(_quantised(plain)),
    "chosen-keys": _chosen_keys,
    "jvp": _jvp,
    "append-token": partial(_appended, "token"),
    "append-rotary": partial(_appended, "turned token"),
    "append-int8-prompt": _int8_prompt,
    "new-shapes": lambda plain: replace(
        plain, views="new", plain=replace(plain, views="repeated", form="repeated shapes")
    ),
    # These hide next to nothing of a short cache, so that the work is the plain call's.
    "ready-made-mask": lambda plain: _beside(plain).with_options(
        mask_mod=masks.sliding_window(plain.k.shape[2] - 6, sink_tokens=4)
    ),
    "own-mask_mod": lambda plain: _beside(plain).with_options(
        mask_mod=lambda b, h, i, j: (j < 40) | (j > 41)
    ),
    "own-score_mod": lambda plain: _beside(plain).with_options(
        score_mod=lambda score, b, h, i, j: 0.9 * score + 0.01 * (j - i)
    ),
}
