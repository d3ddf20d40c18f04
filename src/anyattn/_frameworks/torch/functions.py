"""Carries a traced `score_mod` and `mask_mod` through an operator, as text and tensors."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from anyattn._core.arrays import Array
from anyattn._expr.nodes import Expression, Function, Node, TableType
from anyattn._frameworks.torch import tensors as torch_tensors


def encode(functions: Sequence[Function]) -> tuple[str, list[Array]]:
    """The functions' structure and numbers, and all their tables in order."""
    entries = [
        (each.name, each.expression.nodes, each.expression.result, each.numbers, len(each.tables))
        for each in functions
    ]
    return json.dumps(entries), [table for each in functions for table in each.tables]


def decode(text: str, tables: Sequence[Tensor]) -> dict[str, Any]:
    """The functions by their keywords."""
    functions, unread = {}, iter(tables)
    for name, steps, result, numbers, table_count in json.loads(text) if text else ():
        arrays = tuple(torch_tensors.borrow(name, next(unread)) for _ in range(table_count))
        nodes = tuple(
            Node(op, kind, tuple(arguments), *rest) for op, kind, arguments, *rest in steps
        )
        types = tuple(TableType(array.form.dtype, len(array.form.shape)) for array in arrays)
        functions[name] = Function(name, Expression(nodes, result, types), tuple(numbers), arrays)
    return functions
