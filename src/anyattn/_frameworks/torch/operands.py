"""A call as an operator takes it: flat, and made only of tensors, numbers and text.

An option's kind says how it travels. Operands hold no hidden state, the seed included, so equal
operands give equal results. Only types are checked here; the call checks the values when it runs.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyattn._backends.protocol import Tiles
from anyattn._call import host_arrays
from anyattn._call.parsing import borrow, on_host, parsed, traced
from anyattn._call.preparing import prepare_call
from anyattn._core.arrays import Array
from anyattn._core.checks import shown
from anyattn._core.dtypes import FLOATING
from anyattn._core.errors import InputError
from anyattn._expr.nodes import Expression, Function, Node, TableType, table_name
from anyattn._expr.trace import MaskBase
from anyattn._frameworks.torch import private, tensors
from anyattn._frameworks.torch.subclasses import is_fake, with_values
from anyattn._problem.options import (
    ARRAYS,
    DEFAULTS,
    DIFFERENTIABLE,
    FUNCTIONS,
    INTEGER_ARRAYS,
    OPTIONS,
    PLACES,
    READ_IN_PLACE,
    Arguments,
    Kind,
    names_of,
)

Operands = dict[str, Any]
"""By name. Those that have their defaults may be absent."""

_INT64_END = 2**63
_LARGEST = sys.float_info.max
_DTYPES = {dtype.name: tensors.own_dtype(dtype) for dtype in FLOATING}
_OPTIONAL = tuple(DEFAULTS.items())
_NO_ARGUMENTS = dict.fromkeys(OPTIONS) | DEFAULTS
_CONSTANTS = frozenset(OPTIONS).difference(DIFFERENTIABLE)
_WINDOWS = names_of(Kind.WINDOW)


class EncodedFunctions:
    """A function that is already operands, and so can be in a graph. A call has no other."""

    text: str
    tables: list[Tensor]


def encode_mask_mod(function: Callable[..., Any]) -> str:
    """The `text` of a function, which serves any tables of the same dtypes and ranks."""
    x = torch.zeros(1, 1, 1, 1, device="cpu")
    text: str = convert({"q": x, "k": x, "v": x, "mask_mod": function})["functions"]
    return text


def given_in(arguments: Arguments) -> dict[str, Any]:
    """The arguments that are not at their defaults."""
    given = {"q": arguments.q, "k": arguments.k, "v": arguments.v}
    for (name, default), value in zip(_OPTIONAL, arguments[3:], strict=True):
        if value is not default:
            given[name] = value
    return given


def is_plain(given: dict[str, Any]) -> bool:
    """Whether `encode` takes these as they are. Dynamo can follow both functions."""
    for name, value in given.items():
        if not _CARRIERS[name].takes(value):
            return False
        if name in _CONSTANTS and isinstance(value, Tensor) and tensors.needs_gradient(value):
            return False
    return True


def encode(given: dict[str, Any]) -> Operands:
    operands: Operands = {}
    for name, value in given.items():
        split = _CARRIERS[name].split
        if split is None or isinstance(value, Tensor):
            operands[name] = value
        else:
            operands.update(split(name, value, given["q"]))
    if "dropout_p" in given and "seed" not in given and given["dropout_p"] != 0:
        operands["seed"] = tensors.seed_tensor()
    return operands


def trace(name: str, function: Any, q: Tensor) -> Function:
    """A table has no address if PyTorch must follow it, and the call then needs the operator."""
    is_kept = isinstance(function, MaskBase) and function._kept and name == "mask_mod"
    has_memory = not (torch.compiler.is_compiling() or private.transforms())
    describe = None if is_kept and has_memory else _described
    found = traced(name, function, q, describe)
    assert found
    return found


def _described(name: str, array: Any) -> Array:
    if isinstance(array, (torch.SymInt, torch.SymFloat)):
        dtype = torch.int64 if isinstance(array, torch.SymInt) else torch.float64
        array = torch.ones((), dtype=dtype, device="cpu") * array  # type: ignore[operator]
        array.weak_type = True
    if isinstance(array, Tensor) and (
        tensors.needs_gradient(array)
        or is_fake(array)
        or array.is_meta
        or private.is_transforming()
        or private.fx_is_tracing()
    ):
        return tensors.described(name, with_values(name, array))
    return borrow(name, array)


def convert(given: dict[str, Any]) -> Operands:
    """Encodes any valid call: one with NumPy arrays, functions, or numbers of other types."""
    functions = {name: trace(name, given[name], given["q"]) for name in FUNCTIONS if name in given}
    rest = {name: value for name, value in given.items() if name not in FUNCTIONS}
    return encode(rest if is_plain(rest) else _converted(rest)) | encode_functions(functions)


def _converted(given: dict[str, Any]) -> dict[str, Any]:
    if private.transforms() or getattr(given["q"], "is_meta", False):
        return _converted_without_memory(given)
    # Grad mode stays as it is, so that any other tensor which needs a gradient is refused.
    detached = {n: x.detach() for n in DIFFERENTIABLE if isinstance(x := given.get(n), Tensor)}
    checked = parsed(Arguments(**given | detached))
    plain = {name: value for name, value in given.items() if name != "seed"}
    if foreign := [name for name, value in plain.items() if not is_plain({name: value})]:
        prepare_call(checked)  # It words the error for whatever cannot be converted.
        plain |= {name: _made_plain(name, getattr(checked, name)) for name in foreign}
    if checked.dropout_p:
        plain["seed"] = checked.seed
    return plain


def _converted_without_memory(given: dict[str, Any]) -> dict[str, Any]:
    """Only what is foreign is read. The call checks the rest when it runs."""
    foreign = {name: value for name, value in given.items() if not is_plain({name: value})}
    if isinstance(seed := given.get("seed"), Tensor) and (seed.dtype, seed.dim()) == (
        torch.int64,
        0,
    ):
        del foreign["seed"]  # It is an operand already, and may differ between examples.
    for name, value in foreign.items():
        is_number = isinstance(value, Tensor) and not (value.dim() or private.is_mapped(value))
        if is_number and not tensors.needs_gradient(value):
            foreign[name] = value.item()
    which = sum(1 << PLACES[name] for name in foreign)
    checked = parsed(Arguments(given["q"], None, None)._replace(**foreign), which)
    plain = dict(given)
    for name in foreign:
        value = getattr(checked, name)
        if OPTIONS[name].kind in INTEGER_ARRAYS:
            value = host_arrays.integers(name, value)
        plain[name] = _made_plain(name, value)
        if not is_plain({name: plain[name]}):
            raise InputError(f"{name} cannot be {shown(given[name])}")
    return plain


def differentiable(operands: Operands) -> dict[str, Any]:
    """Every operand that may have a gradient, or None, by the name that its gradient has."""
    found = {name: operands.get(name) for name in DIFFERENTIABLE}
    # Those of score_mod come first, and no other needs a gradient.
    for slot, table in enumerate(operands.get("tables", ())):
        found[table_name("score_mod", slot)] = table
    return found


def decode(operands: Operands) -> Arguments:
    values = {**_NO_ARGUMENTS, **operands}
    if len(values) == len(OPTIONS):  # Each operand is an argument as it stands.
        return tuple.__new__(Arguments, values.values())
    for name in _WINDOWS:
        values[name] = (operands.get(f"{name}_left"), operands.get(f"{name}_right"))
    if "block_q" in operands:
        values["tiles"] = Tiles(operands["block_q"] or None, operands["block_kv"] or None)
    if operands.get("functions"):
        values |= decode_functions(operands["functions"], operands["tables"])
    return Arguments._make(map(values.get, OPTIONS))


def flatten(operands: Operands) -> list[Any]:
    """In the order of the schema."""
    return [operands.get(name, default) for name, default in _DEFAULTS.items()]


def unflatten(values: Sequence[Any]) -> Operands:
    """PyTorch leaves out the last values if they have their defaults."""
    return {name: x for name, x in zip(NAMES, values, strict=False) if x is not None}


# How each kind of option travels.


class _Carrier(NamedTuple):
    types: dict[str, str]
    """The name and schema type of each operand. In a name, `{}` is the option's own."""
    takes: Callable[[Any], bool]
    split: Callable[[str, Any, Tensor], Operands] | None = None
    """Makes operands of a name, a value that is no tensor, and q."""


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _is_int(value: Any, end: int = _INT64_END) -> bool:
    if isinstance(value, int):
        return not isinstance(value, bool) and -_INT64_END <= value < end
    return isinstance(value, torch.SymInt)


def _is_number(value: Any) -> bool:
    return isinstance(value, (float, torch.SymFloat)) or _is_int(value)


def _is_array(value: Any, is_element: Callable[[Any], bool]) -> bool:
    if isinstance(value, (list, tuple)):
        return all(is_element(element) for element in value)
    return isinstance(value, Tensor) or is_element(value)


def _is_floats(value: Any) -> bool:
    """A lone number must be finite, which nothing would check once it is a tensor."""
    return abs(value) <= _LARGEST if isinstance(value, float) else _is_array(value, _is_number)


def _is_window(value: Any) -> bool:
    is_pair = isinstance(value, (list, tuple)) and len(value) == 2
    return is_pair and all(side is None or _is_int(side) for side in value)


def _floats(name: str, value: Any, q: Tensor) -> Operands:
    return {name: torch.tensor(value, dtype=torch.float64, device=q.device)}


def _integers(name: str, value: Any, q: Tensor) -> Operands:
    return {name: torch.tensor(value, dtype=torch.int64, device="cpu")}


_ARRAY = _Carrier({"{}": "Tensor?"}, _is_tensor)
_FLOATS = _Carrier({"{}": "Tensor?"}, _is_floats, _floats)
_INTEGERS = _Carrier({"{}": "Tensor?"}, lambda x: _is_array(x, _is_int), _integers)
_TEXT = _Carrier({"{}": "str?"}, lambda x: isinstance(x, str))
_BY_KIND = {
    Kind.TENSOR: _Carrier({"{}": "Tensor"}, lambda x: isinstance(x, Tensor) and 2 <= x.dim() <= 4),
    **dict.fromkeys(READ_IN_PLACE, _ARRAY),
    **dict.fromkeys(INTEGER_ARRAYS, _INTEGERS),
    Kind.NUMBER: _Carrier({"{}": "float?"}, _is_number),
    Kind.FLAG: _Carrier({"{}": "bool?"}, lambda x: isinstance(x, bool)),
    Kind.WINDOW: _Carrier(
        {"{}_left": "SymInt?", "{}_right": "SymInt?"},
        _is_window,
        lambda name, x, q: {f"{name}_left": x[0], f"{name}_right": x[1]},
    ),
    Kind.SEED: _Carrier(
        {"{}": "Tensor?"},
        lambda x: _is_int(x, end=2 * _INT64_END),
        lambda name, x, q: _integers(name, x - 2 * _INT64_END if x >= _INT64_END else x, q),
    ),
    # All the functions share two operands, which `convert` makes.
    Kind.FUNCTION: _Carrier(
        {"functions": "str", "tables": "Tensor[]"},
        lambda x: isinstance(x, EncodedFunctions),
        lambda name, x, q: {"functions": x.text, "tables": x.tables},
    ),
    Kind.OUT: _Carrier({}, lambda x: False),
    Kind.LAYOUT: _TEXT,
    Kind.SETTING: _TEXT,
}
_CARRIERS = {
    name: _FLOATS if option.takes_numbers else _BY_KIND[option.kind]
    for name, option in OPTIONS.items()
} | {
    "out_dtype": _Carrier(
        {"{}": "ScalarType?"},
        lambda x: x in _DTYPES if isinstance(x, str) else isinstance(x, torch.dtype),
        lambda name, x, q: {name: _DTYPES[x] if isinstance(x, str) else x},
    ),
    "tiles": _Carrier(
        {"block_q": "SymInt?", "block_kv": "SymInt?"},
        lambda x: isinstance(x, Tiles),
        lambda name, x, q: {"block_q": x.block_q or 0, "block_kv": x.block_kv or 0},
    ),
}


def _made_plain(name: str, value: Any) -> Any:
    """Of a parsed and checked argument."""
    kind = OPTIONS[name].kind
    if kind in INTEGER_ARRAYS:
        return torch.from_numpy(np.array(on_host(name, value), np.int64))
    if kind in ARRAYS:
        return _copy(value)
    return value.name if name == "out_dtype" else value


def _copy(array: Array) -> Tensor:
    """Autograd cannot see a foreign array change, so it gets its own. Broadcasts stay small."""
    compact = array.form.without_repeats()
    bits = np.array(array.to_numpy(compact), order="C").view(f"i{compact.dtype.size}")
    copy = torch.from_numpy(bits).view(tensors.own_dtype(compact.dtype))
    return copy.to(array.form.device).expand(array.form.shape)


def encode_functions(given: dict[str, Function]) -> Operands:
    """All their tables share one operand, in order."""
    tables = [_operand(name, table) for name, each in given.items() for table in each.tables]
    text = f"[{', '.join(map(text_of, given.values()))}]"
    return {"functions": text, "tables": tables} if given else {}


def text_of(function: Function) -> str:
    """Its structure and numbers, as one entry of a JSON list."""
    name, expression, numbers, tables = function
    return json.dumps((name, expression.nodes, expression.result, numbers, len(tables)))


def _operand(function: str, table: Array) -> Tensor:
    """No gradient flows through a mask."""
    tensor = table.owner if isinstance(table.owner, Tensor) else _copy(table)
    return tensor.detach() if function == "mask_mod" and tensor.requires_grad else tensor


def decode_functions(
    text: str, tables: Sequence[Tensor], read: Callable[[str, Tensor], Array] = tensors.borrow
) -> dict[str, Function]:
    functions, unread = {}, iter(tables)
    for name, nodes, result, numbers, table_count in _entries(text):
        arrays = tuple(read(name, next(unread)) for _ in range(table_count))
        types = tuple(TableType(array.form.dtype, len(array.form.shape)) for array in arrays)
        functions[name] = Function(name, Expression(nodes, result, types), tuple(numbers), arrays)
    return functions


@lru_cache(maxsize=64)
def _entries(text: str) -> list[tuple[Any, ...]]:
    return [
        (name, tuple(Node(op, kind, tuple(of), *more) for op, kind, of, *more in steps), *rest)
        for name, steps, *rest in json.loads(text)
    ]


# The schema.

# A saved program passes these by position, so the operands of other options follow them.
_FIXED_ORDER = (
    "q", "k", "v", "mask", "bias", "sinks", "alibi_slopes", "q_scale", "k_scale", "v_scale",
    "q_offset", "kv_lengths", "cu_seqlens_q", "cu_seqlens_k", "block_table", "seed", "tables",
    "functions", "scale", "softcap", "dropout_p", "causal", "window_left", "window_right", "layout",
    "out_dtype", "backend", "block_q", "block_kv", "return_lse", "validate", "keep_stats",
    "q_lengths", "kv_indices",
)  # fmt: skip
_TYPES = {
    name.format(option): type if DEFAULTS.get(option) is None else type.removesuffix("?")
    for option, carrier in _CARRIERS.items()
    for name, type in carrier.types.items()
} | {"keep_stats": "bool"}  # Whether a backward pass follows, which rules out the decode kernels.

NAMES = tuple(dict.fromkeys((*_FIXED_ORDER, *_TYPES)))
TENSORS = frozenset(name for name in NAMES if _TYPES[name] in ("Tensor", "Tensor?"))
_DEFAULTS = {name: DEFAULTS.get(name) for name in NAMES}
_DEFAULTS |= {"functions": "", "tables": [], "keep_stats": False}
# All that follows the last operand which every saved program has, has a default.
SCHEMA = ", ".join(
    f"{_TYPES[name]} {name}" + f"={_DEFAULTS[name]!r}" * (place > NAMES.index("keep_stats"))
    for place, name in enumerate(NAMES)
)
