"""Makes operands of a plain call: one of tensors and Python values, which dynamo can follow.

Only types are checked here. The operator checks the values, as any other call does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anyattn._backends.protocol import Tiles
from anyattn._frameworks.torch.operands import Operands
from anyattn._problem.options import Arguments

FLOAT_ARRAYS = ("bias", "sinks", "alibi_slopes", "q_scale", "k_scale", "v_scale")

_INT64_END = 2**63
_DTYPES = {name: getattr(torch, name) for name in ("float64", "float32", "float16", "bfloat16")}


def is_plain(options: Arguments) -> bool:
    q, k, v = options.q, options.k, options.v
    return (
        all(isinstance(tensor, Tensor) and 2 <= tensor.dim() <= 4 for tensor in (q, k, v))
        and all(absent is None for absent in (options.out, options.score_mod, options.mask_mod))
        and (options.mask is None or isinstance(options.mask, Tensor))
        and all(_is_array(getattr(options, name), _is_number) for name in FLOAT_ARRAYS)
        and all(_is_array(each, _is_int) for each in (options.kv_lengths, options.q_lengths))
        and _is_array(options.q_offset, _is_int)
        and all(_is_array(each, _is_int) for each in (options.cu_seqlens_q, options.cu_seqlens_k))
        and (options.block_table is None or isinstance(options.block_table, Tensor))
        and all(each is None or _is_number(each) for each in (options.scale, options.softcap))
        and _is_number(options.dropout_p)
        and (options.seed is None or _is_int(options.seed, end=2 * _INT64_END))
        and all(isinstance(flag, bool) for flag in (options.causal, options.return_lse))
        and isinstance(options.validate, bool)
        and (options.window is None or _is_window(options.window))
        and isinstance(options.layout, str)
        and (options.out_dtype is None or _is_dtype(options.out_dtype))
        and (options.backend is None or isinstance(options.backend, str))
        and (options.tiles is None or isinstance(options.tiles, Tiles))
    )


def operands_of(options: Arguments) -> Operands:
    q, k, v = options.q, options.k, options.v
    left, right = (None, None) if options.window is None else options.window
    out_dtype, tiles = options.out_dtype, options.tiles
    return Operands(
        q=q,
        k=k,
        v=v,
        mask=options.mask,
        bias=_floats(options.bias, q),
        sinks=_floats(options.sinks, q),
        alibi_slopes=_floats(options.alibi_slopes, q),
        q_scale=_floats(options.q_scale, q),
        k_scale=_floats(options.k_scale, q),
        v_scale=_floats(options.v_scale, q),
        q_offset=_integers(options.q_offset),
        kv_lengths=_integers(options.kv_lengths),
        q_lengths=_integers(options.q_lengths),
        cu_seqlens_q=_integers(options.cu_seqlens_q),
        cu_seqlens_k=_integers(options.cu_seqlens_k),
        block_table=options.block_table,
        seed=_seed(options.seed) if options.dropout_p != 0 else None,
        tables=[],
        functions="",
        scale=options.scale,
        softcap=options.softcap,
        dropout_p=options.dropout_p,
        causal=options.causal,
        window_left=left,
        window_right=right,
        layout=options.layout,
        out_dtype=_DTYPES[out_dtype] if isinstance(out_dtype, str) else out_dtype,
        backend=options.backend,
        block_q=None if tiles is None else tiles.block_q or 0,
        block_kv=None if tiles is None else tiles.block_kv or 0,
        return_lse=options.return_lse,
        validate=options.validate,
        keep_stats=False,
    )


def _is_int(value: Any, end: int = _INT64_END) -> bool:
    if isinstance(value, int):
        return not isinstance(value, bool) and -_INT64_END <= value < end
    return isinstance(value, torch.SymInt)


def _is_number(value: Any) -> bool:
    return isinstance(value, (float, torch.SymFloat)) or _is_int(value)


def _is_array(value: Any, is_element: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(is_element(element) for element in value)
    return value is None or isinstance(value, Tensor) or is_element(value)


def _is_window(value: Any) -> bool:
    is_pair = isinstance(value, (list, tuple)) and len(value) == 2
    return is_pair and all(side is None or _is_int(side) for side in value)


def _is_dtype(value: Any) -> bool:
    return value in _DTYPES if isinstance(value, str) else isinstance(value, torch.dtype)


def _floats(value: Any, q: Tensor) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.float64, device=q.device)


def _integers(value: Any) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.int64, device="cpu")


def _seed(seed: int | None) -> Tensor | None:
    """Drawn by an operator of PyTorch's, which compilers and checkpointing know how to replay."""
    if seed is None:
        return torch.randint(_INT64_END - 1, (), dtype=torch.int64, device="cpu")
    return _integers(seed - 2 * _INT64_END if seed >= _INT64_END else seed)
