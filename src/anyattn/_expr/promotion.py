"""The types of traced values, and how PyTorch, NumPy and JAX each promote them."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from anyattn._core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UNSIGNED, DType, by_name
from anyattn._expr.nodes import Kind

Category = Literal["bool", "int", "float"]
Least = Literal["bool", "int", "float", "quotient"]
"""What an operation makes at the least. NumPy divides integers more widely than it takes roots."""

UINT64 = UNSIGNED[-1]
WEAK, SCALAR, STRONG = range(3)
"""Python's numbers, PyTorch's tensors of no axes, and the rest. The stronger sets the width."""
_CATEGORIES = ("bool", "int", "float")


class Rules(NamedTuple):
    """A framework, with its default dtypes."""

    framework: Literal["numpy", "torch", "jax"]
    integer: DType
    floating: DType


NUMPY = Rules("numpy", INT64, FLOAT64)
_TORCH, _TORCH_64 = Rules("torch", INT64, FLOAT32), Rules("torch", INT64, FLOAT64)
_JAX, _JAX_64 = Rules("jax", INT32, FLOAT32), Rules("jax", INT64, FLOAT64)


def rules_of(array: Any) -> Rules:
    """Arrays of any other framework follow NumPy."""
    if isinstance(array, np.ndarray):
        return NUMPY
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(array, torch.Tensor):
        return _TORCH_64 if torch.get_default_dtype() is torch.float64 else _TORCH
    if jax and isinstance(array, jax.Array):
        return _JAX_64 if jax.config.jax_enable_x64 else _JAX
    return NUMPY


@dataclass(frozen=True, eq=False, slots=True)
class Type:
    """Made only by `type_of`, so that equal types are one object and quick to look up."""

    dtype: DType
    rules: Rules
    claim: int
    """Whose rules win: a table's (2) over q's (1), and those over a number's (0)."""
    strength: int
    loose: bool
    """Whether the width comes from positions and Python's numbers, and not from data or a cast."""
    category: Category
    kind: Kind
    """The kind of node that holds it."""
    is_narrow: bool
    """Whether that kind has numbers that the dtype lacks."""

    def but(self, dtype: DType, *, loose: bool) -> Type:
        return type_of(dtype, self.rules, self.claim, STRONG, loose)


@cache
def type_of(dtype: DType, rules: Rules, claim: int, strength: int, loose: bool, /) -> Type:
    category = dtype.kind
    assert category != "other"
    kind: Kind = "double" if dtype == FLOAT64 else category
    is_narrow = dtype.size < {"bool": 0, "int": 8, "float": 4}[category]
    return Type(dtype, rules, claim, strength, loose, category, kind, is_narrow)


PYTHON_TYPES = {
    number: type_of(dtype, NUMPY, 0, WEAK, True)
    for number, dtype in ((bool, BOOL), (int, INT64), (float, FLOAT64))
}


@cache
def limits(dtype: DType) -> tuple[int, int]:
    found = np.iinfo(dtype.numpy)
    return int(found.min), int(found.max)


@cache
def working_type(type: Type) -> Type:
    """The dtype in which a function of several steps is computed, to be rounded or wrapped once."""
    if not type.is_narrow:
        return type
    return type.but(INT64 if type.category == "int" else FLOAT32, loose=type.loose)


@cache
def flag_type(type: Type) -> Type:
    return type.but(BOOL, loose=type.loose)


@cache
def result_type(least: Least, *types: Type) -> Type:
    """The type in which an operation takes operands of these types."""
    leader = max(types, key=lambda type: type.claim)
    rules = leader.rules
    operands = [(type.dtype, _strength(type, rules)) for type in types]
    if rules.framework == "numpy":
        dtype, strength = _in_numpy(operands), STRONG
    else:
        dtype, strength = _by_strength(operands, rules)
    if dtype.kind != "float" and least in ("float", "quotient"):
        dtype = _floating(dtype, rules, least)
        strength = strength if rules.framework == "jax" else STRONG
    elif dtype == BOOL and least == "int":
        dtype = rules.integer
    data = [type.dtype for type in types if not type.loose and type.dtype != BOOL]
    # Floats that positions merely widened are as loose as the positions.
    loose = all(it.kind == dtype.kind == "float" and it.size < dtype.size for it in data)
    if dtype.kind == "float" and dtype.size < 4:
        loose = False
    return type_of(dtype, rules, leader.claim, strength, loose)


def _strength(type: Type, rules: Rules) -> int:
    """PyTorch takes NumPy's scalars for Python's numbers, and only it has a middle strength."""
    if type.strength != SCALAR:
        return type.strength
    if rules.framework != "torch":
        return STRONG
    return SCALAR if type.rules.framework == "torch" else WEAK


def _in_numpy(operands: list[tuple[DType, int]]) -> DType:
    """NumPy 2's rules, whichever is installed: arrays with an axis are never typed by value."""
    arrays = [np.ones(1, dtype.numpy) for dtype, strength in operands if strength != WEAK]
    numbers = [dtype.numpy.type(1).item() for dtype, strength in operands if strength == WEAK]
    total: Any = reduce(np.multiply, [*arrays, *numbers], np.ones(1, bool))
    return by_name(total.dtype.name)


def _by_strength(operands: list[tuple[DType, int]], rules: Rules) -> tuple[DType, int]:
    """The strongest operands of the highest category decide."""
    category = max((dtype.kind for dtype, _ in operands), key=_CATEGORIES.index)
    highest = [(dtype, strength) for dtype, strength in operands if dtype.kind == category]
    strongest = max(strength for _, strength in highest)
    if strongest == WEAK:
        dtype = {"bool": BOOL, "int": rules.integer, "float": rules.floating}[category]
        return dtype, WEAK if rules.framework == "jax" else STRONG
    dtype = reduce(_wider, (dtype for dtype, strength in highest if strength == strongest))
    if rules == _JAX and dtype.size == 8 and all(it.size < 8 for it, _ in highest):
        dtype = INT32
    # PyTorch stores 8-bit floats and does not compute with them.
    if rules.framework == "torch" and dtype.kind == "float" and dtype.size == 1:
        dtype = FLOAT32
    return dtype, STRONG


def _wider(first: DType, second: DType) -> DType:
    if first.kind != "float":
        return by_name(np.promote_types(first.numpy, second.numpy).name)
    if first != second and first.size == second.size:
        return FLOAT32
    return max(first, second, key=lambda dtype: dtype.size)


def _floating(dtype: DType, rules: Rules, least: Least) -> DType:
    if rules.framework == "torch":
        return rules.floating
    if rules.framework == "jax":
        return rules.floating if dtype.size == 8 else FLOAT32
    return FLOAT64 if least == "quotient" else by_name(np.promote_types(dtype.numpy, "e").name)
