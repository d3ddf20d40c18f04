"""Makes operands of any valid call: with NumPy arrays, functions, or numbers of other types."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyattn._call.parsing import borrow, on_host
from anyattn._call.preparing import prepare_call
from anyattn._core.arrays import Array
from anyattn._frameworks.torch import functions, plain
from anyattn._frameworks.torch.operands import Operands
from anyattn._problem.options import (
    ARRAYS,
    DIFFERENTIABLE,
    FUNCTIONS,
    INTEGER_ARRAYS,
    OPTIONS,
    Arguments,
    names_of,
)


def operands_of(given: Arguments) -> Operands:
    # Grad mode stays as it is, so that any other tensor which needs a gradient is refused.
    detached = given._replace(**{name: _detached(getattr(given, name)) for name in DIFFERENTIABLE})
    call = prepare_call(detached)
    checked = call.inputs

    def tensor(name: str) -> Any:
        value = getattr(given, name)
        if value is None or isinstance(value, Tensor):
            return value
        if OPTIONS[name].kind in INTEGER_ARRAYS:
            return torch.from_numpy(np.array(on_host(name, value), np.int64))
        return _copy(getattr(checked, name))

    text, tables = functions.encode([it for name in FUNCTIONS if (it := getattr(checked, name))])
    arguments = checked._replace(
        **{name: tensor(name) for name in names_of(*ARRAYS)},
        scale=call.problem.scale,
        out_dtype=call.problem.out.dtype.name,
    )
    return plain.operands_of(arguments)._replace(
        functions=text,
        tables=[each.owner if isinstance(each.owner, Tensor) else _copy(each) for each in tables],
    )


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _copy(array: Array) -> Tensor:
    """Autograd cannot see a foreign array change, so it gets its own. Broadcasts stay small."""
    compact = array.form.without_repeats()
    copy = torch.empty(compact.shape, dtype=getattr(torch, compact.dtype.name), device="cpu")
    borrow("a copy", copy).to_numpy()[...] = array.to_numpy(compact)
    return copy.to(array.form.device).expand(array.form.shape)
