"""Turns a call's data into kernel arguments, copying to the device the little that is not there."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton.tools.tensor_descriptor import TensorDescriptor

from anyattn._backends.protocol import Gradients
from anyattn._backends.triton import expressions, planner
from anyattn._backends.triton.records import STORED, Arrays, Dropping, Spec, Vectors, View, Wide
from anyattn._core import dtypes
from anyattn._core.arrays import Array, Form
from anyattn._core.errors import UnsupportedError
from anyattn._expr.bounds import Bounded
from anyattn._expr.evaluate import index_error
from anyattn._problem.dropout import dropout_of
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.scores import functions_of

_CODES = {name: code for code, name in enumerate(STORED)}
_WIDEST_QUICK_CAP = 128
"""`quick_tanh` errs by up to 6e-7, and a score by the cap times that."""


@lru_cache(maxsize=1024)
def _element_strides(form: Form) -> tuple[int, ...]:
    return tuple(stride // form.dtype.size for stride in form.strides) or (0,)


class Stage:
    """One call's arguments, and the temporary tensors behind them."""

    def __init__(
        self, problem: Problem, inputs: Arguments, gradients: Gradients | None = None
    ) -> None:
        """`gradients` are those of a backward pass."""
        self._backward = gradients is not None
        self._learned = gradients.learned if gradients else {}
        self._problem, self._inputs = problem, inputs
        self._device = problem.q.device
        self._temporaries: list[torch.Tensor] = []
        self._faults: list[tuple[Bounded, torch.Tensor]] = []
        self._code: dict[str, Any] = {}
        views: dict[str, Any] = {
            name: self.view(getattr(inputs, name), form)
            for name, form in problem.forms.items()
            if name not in ("alibi_slopes", "kv_indices")  # The adjustment captures the slopes.
        }
        for name in "qkv":
            views[name] = Vectors._make(views[name])
        for name, form in problem.masks.items():
            views[name] = self._as_mask(views[name], form)
        if problem.is_indexed:
            views["kv_indices"] = self._sorted(inputs.kv_indices, problem.options.kv_indices)
        for name in problem.integers:
            values = getattr(inputs, name)
            views[name] = self.view(values) if type(values) is Array else self._uploaded(values)
        if not problem.is_plain:
            views |= self._captures()
        self.arrays = Arrays(**views)

    def with_expressions(self, spec: Spec) -> Spec:
        return spec._replace(**self._code) if self._code else spec

    def view(self, array: Array, form: Form | None = None) -> View:
        form = form or array.form
        if 0 in form.shape:  # A clamped index must still have something to read.
            return self.scratch(Form(form.dtype, (1,) * len(form.shape), (0,) * len(form.shape)))
        if form.device != self._device:
            return self._uploaded(array.to_numpy(form.without_repeats()))
        if array.address % form.dtype.size:
            raise UnsupportedError(
                'the "triton" back end does not support misaligned arrays; back ends that do: cpu'
            )
        return View(array.address, _element_strides(form), _CODES[form.dtype.name])

    def vectors(self, array: Array, form: Form | None = None) -> View:
        return Vectors._make(self.view(array, form))

    def scratch(self, form: Form) -> View:
        size = max(math.prod(form.shape), 1) * form.dtype.size
        return View(self._memory(size), _element_strides(form), _CODES[form.dtype.name])

    def unused(self, form: Form) -> View:
        """For an argument that this launch never touches, though others of its kernel do."""
        return View(self.arrays.q.base & -16, _element_strides(form), _CODES[form.dtype.name])

    def raise_any_fault(self) -> None:
        for bounded, fault in self._faults:
            if slot := int(fault.item()):
                raise index_error(bounded.function, slot - 1)

    def _memory(self, size: int) -> int:
        return self._kept(torch.empty(size, dtype=torch.uint8, device=self._device))

    def _filled(self, value: Any, dtype: dtypes.DType) -> int:
        """Filling takes no host memory, so a graph can capture it."""
        return self._kept(
            torch.full((1,), value, dtype=getattr(torch, dtype.name), device=self._device)
        )

    def _kept(self, tensor: torch.Tensor) -> int:
        self._temporaries.append(tensor)
        return tensor.data_ptr()

    def _as_mask(self, view: View, form: Form) -> View:
        entries, heads, rows, keys = view.strides
        strides = (entries, heads, rows, keys if form.shape[3] > 1 else 1)
        is_large = rows and form.dtype.kind == "float" and planner.has_many_rows(self._problem)
        return (Vectors if is_large else View)(view.base, strides, view.stored)

    def _sorted(self, indices: Array, form: Form) -> View:
        distinct = form.without_repeats()
        if 0 in form.shape:
            return self.view(indices, form)
        if form.device == "cpu":
            self._refuse_capture("lists or host arrays; pass CUDA tensors and validate=False")
            lists = torch.from_numpy(indices.to_numpy(distinct).copy()).to(self._device)
        else:
            lists = indices.owner.as_strided(distinct.shape, _element_strides(distinct))
        lists = lists.sort().values.expand(form.shape)
        strides = tuple(step * (n > 1) for n, step in zip(form.shape, lists.stride(), strict=True))
        return View(self._kept(lists), strides, _CODES[form.dtype.name])

    def _captures(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if dropout := dropout_of(self._inputs):
            self._refuse_capture("dropout: every replay would drop the same weights")
            seed = Wide(dropout.signed_seed)
            origin = Wide(dropout.first_row), Wide(dropout.first_key)
            found["dropout"] = Dropping(seed, dropout.threshold, float(dropout.gain), *origin)
        for role, bounded in functions_of(self._problem, self._inputs).items():
            is_quick = role == "adjustment" and self._has_narrow_cap()
            self._code[role] = expressions.lower(bounded, is_quick=is_quick)
            if self._backward and role != "mask_mod":
                self._code[f"{role}_slope"] = expressions.lower(
                    bounded, slope=True, is_quick=is_quick
                )
            sums = {slot: it for (of, slot), it in self._learned.items() if of == role}
            if sums:
                self._code[f"{role}_learning"] = expressions.lower_learning(bounded, tuple(sums))
            found[role] = expressions.captured(bounded, self.view, self._fault(bounded), sums)
        return found

    def _has_narrow_cap(self) -> bool:
        cap = self._inputs.softcap or math.inf
        return cap <= _WIDEST_QUICK_CAP and planner.has_narrow_weights(self._problem)

    def _fault(self, bounded: Bounded) -> View | None:
        if bounded.stays_in_range or self._backward or not self._inputs.validate:
            return None
        self._refuse_capture("the check of a table's indices; pass validate=False")
        fault = torch.zeros(1, dtype=torch.int32, device=self._device)
        self._faults.append((bounded, fault))
        return View(fault.data_ptr(), (1,), _CODES["int32"])

    def _refuse_capture(self, what: str) -> None:
        if self._device != "cpu" and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(f"a CUDA graph cannot capture {what}")

    def _uploaded(self, values: NDArray[Any]) -> View:
        dtype = dtypes.by_name(values.dtype.name)
        if not values.size:
            return self.view(Array(Form.contiguous(dtype, values.shape), 0, None))
        if dtype in (dtypes.INT64, dtypes.FLOAT64) and (values == values.flat[0]).all():
            address = self._filled(values.flat[0].item(), dtype)
            strides = (0,) * max(values.ndim, 1)
        else:
            self._refuse_capture("lists or host arrays; pass CUDA tensors and validate=False")
            data = torch.from_numpy(values.flatten().view(np.uint8))
            address = self._kept(data.to(self._device, non_blocking=True))
            steps = _element_strides(Form.contiguous(dtype, values.shape))
            strides = tuple(step * (n > 1) for n, step in zip(values.shape, steps, strict=False))
        return View(address, strides or (0,), _CODES[dtype.name])


def _is_tiled(form: Form) -> bool:
    """Whether the copy engine can fetch its tiles, if its address is aligned too."""
    *outer, last = form.strides
    return (
        form.dtype.size == last == 2
        and 0 not in form.shape
        and all(
            n == 1 or (0 < stride < 1 << 40 and stride % 16 == 0)
            for n, stride in zip(form.shape, outer, strict=False)
        )
    )


def descriptor(array: Array, form: Form, rows: int, columns: int) -> Any:
    """Lets the copy engine fetch tiles of `(rows, columns)`, or None if it cannot."""
    if array.address % 16 or not isinstance(array.owner, torch.Tensor) or not _is_tiled(form):
        return None
    *outer, _ = _element_strides(form)
    strides = [stride if n > 1 else 8 for n, stride in zip(form.shape, outer, strict=False)]
    return TensorDescriptor(array.owner, list(form.shape), [*strides, 1], [1, 1, rows, columns])
