"""The operators' arithmetic, for `FlopCounterMode`. As for PyTorch's own, hidden keys count too."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch

from anyattn._frameworks.torch import private
from anyattn._frameworks.torch.operands import Operands, unflatten
from anyattn._frameworks.torch.subclasses import is_fake


def register() -> None:
    """Only once the program has imported the counter, whose module loads Triton."""
    if counter := sys.modules.get("torch.utils.flop_counter"):
        operators = torch.ops.anyattn
        formulas = {operators.attention: _forward, operators.attention_backward: _backward}
        for registry in (counter.flop_registry, *private.flop_registries()):
            registry.update(formulas | registry)


def _forward(*values: Any, out_val: Any = None) -> int:
    operands = unflatten(values)
    return int(2 * _scores(operands) * (operands["q"].shape[-1] + operands["v"].shape[-1]))


def _backward(*values: Any, out_val: Any = None) -> int:
    """The scores again, and the gradients of the weights, v, q and k."""
    operands = unflatten(values[5:])
    return int(2 * _scores(operands) * (3 * operands["q"].shape[-1] + 2 * operands["v"].shape[-1]))


def _scores(operands: Operands) -> Any:
    q, k = operands["q"], operands["k"]
    rows = math.prod(q.shape[:-1])
    if "kv_indices" in operands:
        return rows * operands["kv_indices"].shape[-1]
    tokens = -3 if operands["layout"] == "bshd" and k.dim() > 2 else -2
    keys = k.shape[tokens]
    if "block_table" in operands:
        keys = k.shape[1] * operands["block_table"].shape[-1]
    elif "cu_seqlens_k" not in operands:
        return rows * keys
    if is_fake(q) or not rows:  # The lengths are unknown, so this is a bound.
        return rows * keys
    if "cu_seqlens_k" in operands:
        lengths = operands["cu_seqlens_k"].diff().tolist()
    else:
        lengths = operands["kv_lengths"].flatten().tolist() if "kv_lengths" in operands else [keys]
    if "cu_seqlens_q" not in operands:
        return rows * sum(lengths) // len(lengths)
    queries = operands["cu_seqlens_q"].diff().tolist()
    lengths *= len(queries) // len(lengths)
    return rows // q.shape[tokens] * sum(map(math.prod, zip(queries, lengths, strict=True)))
