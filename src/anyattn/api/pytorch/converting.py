"""Makes operands of any valid call: with NumPy arrays, functions, or numbers of other types."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyattn.api import training
from anyattn.api.arguments import borrow, floats, on_host
from anyattn.api.options import Options, Placement
from anyattn.api.preparing import prepare_call
from anyattn.api.pytorch import functions, plain
from anyattn.api.pytorch.operands import Operands
from anyattn.arrays import Array
from anyattn.problem import options as checks


def operands_of(
    q: Tensor, k: Any, v: Any, options: Options, placement: Placement | None
) -> Operands:
    # Grad mode stays as it is, so that any other tensor which needs a gradient is refused.
    options = training.frozen(options, q)
    detached = {name: _detached(getattr(options, name)) for name in ("mask", "bias", "sinks")}
    call = prepare_call(
        q.detach(), _detached(k), _detached(v), options._replace(**detached), placement
    )

    def tensor(name: str, value: Any, read: Any = borrow) -> Any:
        return value if value is None or isinstance(value, Tensor) else _copy(read(name, value))

    traced = [each for each in (options.score_mod, options.mask_mod) if each is not None]
    text, tables = functions.encode(traced)
    dropout = call.inputs.extras.dropout
    options = options._replace(
        **{name: tensor(name, getattr(options, name), floats) for name in plain.FLOAT_ARRAYS},
        mask=tensor("mask", options.mask),
        q_offset=_integers("q_offset", options.q_offset),
        kv_lengths=_integers("kv_lengths", options.kv_lengths),
        q_lengths=_integers("q_lengths", options.q_lengths),
        scale=call.problem.scale,
        softcap=call.inputs.extras.softcap,
        dropout_p=dropout.probability if dropout else 0.0,
        seed=dropout.seed if dropout else None,
        causal=call.problem.causal,
        window=call.problem.window,
        layout=str(options.layout),
        out_dtype=call.problem.out.dtype.name,
        return_lse=checks.flag("return_lse", options.return_lse),
        validate=checks.flag("validate", options.validate),
    )
    if placement:
        placement = placement._replace(
            cu_seqlens_q=_integers("cu_seqlens_q", placement.cu_seqlens_q),
            cu_seqlens_k=_integers("cu_seqlens_k", placement.cu_seqlens_k),
            block_table=_integers("block_table", placement.block_table),
        )
    return plain.operands_of(q, tensor("k", k), tensor("v", v), options, placement)._replace(
        functions=text,
        tables=[each.owner if isinstance(each.owner, Tensor) else _copy(each) for each in tables],
    )


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _integers(name: str, value: Any) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    return torch.from_numpy(np.array(on_host(name, value), np.int64))


def _copy(array: Array) -> Tensor:
    """Autograd cannot see a foreign array change, so it gets its own. Broadcasts stay small."""
    compact = array.form.without_repeats()
    copy = torch.empty(compact.shape, dtype=getattr(torch, compact.dtype.name), device="cpu")
    borrow("a copy", copy).to_numpy()[...] = array.to_numpy(compact)
    return copy.to(array.form.device).expand(array.form.shape)
