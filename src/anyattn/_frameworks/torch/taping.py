"""Score and mask functions under `torch.compile`, where only Dynamo may run them.

Dynamo runs a function on meta tensors, and so guards all that it reads. A mode notes each operation
on a *tape* of constants, which is played back on traced values while compiling. The tensors that
the function captured become operands of the graph's one node, and so do numbers that vary.
"""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value
from torch.overrides import TorchFunctionMode

from anyattn._core.errors import InputError, UnsupportedError
from anyattn._expr import trace as tracing
from anyattn._expr.spellings import BINARY, call_torch
from anyattn._expr.tables import spelled_out
from anyattn._frameworks.torch.operands import EncodedFunctions, text_of, trace
from anyattn._frameworks.torch.subclasses import ORDINARY

_CONSTANTS = (type(None), type(...), bool, str, torch.dtype, torch.device)
_IN_PLACE = {f"i{name}" for name in BINARY}
_QUESTIONS = ("__get__", "__len__", "dim", "size", "numel", "is_floating_point")
_ANY_LENGTH = 2
"""Stands for a length that varies, on which an expression does not depend."""


def taped(functions: dict[str, Any], q: Tensor) -> EncodedFunctions | None:
    """None if they must run outside the graph."""
    # A graph break in the loop below makes Python run this frame from its start.
    if not torch.compiler.is_dynamo_compiling():
        return None
    scores = torch.float64 if q.dtype == torch.float64 else torch.float32
    entries, tables = [], []
    for name, function in functions.items():
        tape, has_position = _Tape(), tracing.takes_position(function)
        dtypes = [scores] * (name == "score_mod") + [torch.int64] * 5
        *leaves, offset = [tape.add(_blank((), dtype), None) for dtype in dtypes]
        tracing.taped_offsets.append(offset)
        with tape:
            result = function(*leaves, **({"q_pos": leaves[-2] + offset} if has_position else {}))
        tracing.taped_offsets.pop()
        result = tape.noted(result)
        forms = tuple((x.dtype, _known_shape(x), is_number) for x, is_number in tape.captured)
        played = _played(name, tuple(tape.steps), result, forms, scores)
        if played is None:
            return None
        entries.append(played[0])
        tables += [tape.table(name, *source) for source in played[1]]
    encoded = EncodedFunctions()
    encoded.text, encoded.tables = "[" + ", ".join(entries) + "]", tables
    return encoded


def _require(condition: bool) -> None:
    if not condition:
        _function_needs_more_than_pytorch_operations_on_ordinary_tensors()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _function_needs_more_than_pytorch_operations_on_ordinary_tensors() -> None:
    """Breaks the graph. With `fullgraph=True`, Dynamo's error shows this name."""


def _blank(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _known_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(operator.index(n) if has_static_value(n) else _ANY_LENGTH for n in tensor.shape)


def _items(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return [item for part in value for item in _items(part)]
    return [value]


def _is_step(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def _off_meta(value: Any) -> Any:
    """`score.device` is the CPU, as in eager mode, so that a tensor made there has values."""
    return "cpu" if isinstance(value, torch.device) and value.type == "meta" else value


def _blanked(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    if isinstance(value, (tuple, list)):
        return tuple(_blanked(item) for item in value)
    return _blank(value.shape, value.dtype) if isinstance(value, Tensor) else value


class _Tape(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.captured: list[tuple[Tensor, bool]] = []
        """Each with whether it holds a Python number."""

    def __torch_function__(
        self, function: Any, types: Any, operands: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        items = _items((operands, [*keywords.values()]))
        # Dynamo computes NumPy's functions without showing them to a mode.
        _require(not any(isinstance(item, (np.ndarray, np.generic)) for item in items))
        name, is_method, is_in_place = _described(function)
        if name in _QUESTIONS or not any(map(_is_step, items)):
            keywords = {key: _off_meta(value) for key, value in keywords.items()}
            return function(*map(_off_meta, operands), **keywords)
        if name.strip("_") == "getitem":
            result = _indexed(*operands)
        else:
            for item in items:
                if isinstance(item, Tensor) and item.dim() == 1:
                    operator.index(item.shape[0])  # A vector's width is part of the graph.
            result = function(*_blanked(operands), **{n: _blanked(x) for n, x in keywords.items()})
        named = tuple((key, self.noted(value)) for key, value in keywords.items())
        result = self.add(result, (name, is_method, self.noted(operands), named))
        if is_in_place:
            _require(_is_step(operands[0]))
            operands[0].anyattn_step = result.anyattn_step
        return result

    def add(self, result: Any, step: Any) -> Any:
        _require(isinstance(result, Tensor))
        blank: Any = _blank(result.shape, result.dtype)
        blank.anyattn_step = len(self.steps)
        self.steps.append(step)
        return blank

    def noted(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, (tuple, list)):
            return "items", *[self.noted(item) for item in value]
        if isinstance(value, slice):
            return "slice", *[self.noted(it) for it in (value.start, value.stop, value.step)]
        if _is_step(value):
            _require(hasattr(value, "anyattn_step"))
            return "step", value.anyattn_step
        if isinstance(value, _CONSTANTS):
            return "constant", _off_meta(value)
        if isinstance(value, (int, float)):
            if has_static_value(value):
                return "constant", guard_scalar(value)
            dtype = torch.int64 if isinstance(value, int) else torch.float64
            self.captured.append((torch.ones((), dtype=dtype, device="cpu") * value, True))
        else:
            _require(type(value) in ORDINARY)
            self.captured.append((value, False))
        return "captured", len(self.captured) - 1

    def table(self, function: str, place: int | None, values: Any) -> Tensor:
        if place is None:
            return torch.tensor(values, device="cpu")
        tensor = self.captured[place][0]
        tensor = tensor.reshape(1) if values else tensor
        return tensor.detach() if function == "mask_mod" else tensor


def _indexed(table: Tensor, index: Any) -> Tensor:
    """What indexing gives, without the values that an index of no axes is asked for."""
    items = index if isinstance(index, tuple) else (index,)
    for axis, item in enumerate(spelled_out(items, table.dim())):
        if isinstance(item, slice):
            operator.index(table.shape[axis])
    plain = [0 if isinstance(it, Tensor) and it.dim() == 0 else _blanked(it) for it in items]
    return _blank(table.shape, table.dtype)[tuple(plain)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _described(function: Any) -> tuple[str, bool, bool]:
    """Its name, or that of its pure form; whether it is a method; and whether it works in place."""
    name, is_method = function.__name__, "Tensor" in getattr(function, "__qualname__", "")
    if name.strip("_") in _IN_PLACE:
        return name.strip("_")[1:], is_method, True
    is_in_place = is_method and name.endswith("_") and not name.endswith("__")
    return name[:-1] if is_in_place else name, is_method, is_in_place


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _played(name: str, steps: Any, result: Any, forms: Any, scores: torch.dtype) -> Any:
    """The function's text, and where each of its tables comes from. None if it is refused."""
    stand_ins = [_stand_in(place, *form) for place, form in enumerate(forms)]
    try:
        function = trace(name, partial(_play, steps, result, stand_ins), _blank((), scores))
    except (InputError, UnsupportedError):  # The eager call raises it again, as itself.
        return None
    sources = tuple(
        (owner.storage_offset(), form.shape == (1,))
        if isinstance(owner, Tensor)
        else (None, tuple(owner.tolist()))
        for form, _, owner in function.tables
    )
    return text_of(function), sources


def _stand_in(place: int, dtype: torch.dtype, shape: tuple[int, ...], is_number: bool) -> Tensor:
    """Its offset tells which tensor it stands for, even once it is reshaped."""
    tensor: Any = _blank(place + 1, dtype)[place].expand(shape)
    tensor.weak_type = is_number
    return tensor  # type: ignore[no-any-return]


def _play(steps: Any, result: Any, captured: list[Tensor], *leaves: Any) -> Any:
    values = [*leaves, None]  # Asking for the offset makes a function depend on positions.

    def read(kind: str, *parts: Any) -> Any:
        if kind in ("items", "slice"):
            items = tuple(read(*part) for part in parts)
            return items if kind == "items" else slice(*items)
        if kind == "step":
            return tracing.query_offset() if parts[0] == len(leaves) else values[parts[0]]
        return parts[0] if kind == "constant" else captured[parts[0]]

    for name, is_method, operands, named in steps[len(values) :]:
        keywords = {key: read(*value) for key, value in named}
        values.append(call_torch(name, is_method, read(*operands), keywords))
    return read(*result)
