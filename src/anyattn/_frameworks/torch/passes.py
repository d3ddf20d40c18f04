"""One pass of a call, or of any of its derivatives, as a record beside a flat list of tensors.

With `g` the gradients of the results, every derivative of attention is a gradient of one scalar:
`sum(g * results)`, after some directional derivatives. The backward pass is its gradient by the
operands. A tangent is its gradient by `g`, after one step along the operands' tangents. The
derivative of a pass is then another pass, with one more step.

A tensor is named for what it is shaped like: `q`, `q'1` for a direction of q, or `out'g`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from anyattn._expr.nodes import table_name
from anyattn._frameworks.torch.operands import TENSORS, Operands
from anyattn._problem.shapes import lse_shape_of

Named = dict[str, Tensor]

UPSTREAM = ("out'g", "lse'g")
SAVED = ("out'saved", "stats'saved")
"""Of the forward pass, for the backward kernel."""
KNOWN = ("out'known", "lse'known")
"""Tangents that the forward kernel has computed along with the results."""


def base_of(name: str) -> str:
    return name.partition("'")[0]


@dataclass(frozen=True)
class Pass:
    settings: Operands
    """The operands that are not tensors."""
    names: tuple[str, ...]
    wanted: tuple[str, ...]
    """The names of its results. For a derivative, the tensors to take the gradient by."""
    steps: tuple[Mapping[str, str], ...] = ()
    """The directional derivatives in order, each as the names of some tensors' directions."""

    @classmethod
    def of(cls, operands: Operands, wanted: Sequence[str]) -> tuple[Pass, Named]:
        tensors = {name: x for name, x in operands.items() if name in TENSORS}
        settings = {name: x for name, x in operands.items() if name not in (*tensors, "tables")}
        tensors |= {_table(at): table for at, table in enumerate(operands.get("tables", ()))}
        return cls(settings, tuple(tensors), tuple(wanted)), tensors

    @property
    def tables(self) -> list[str]:
        return [name for at in range(len(self.names)) if (name := _table(at)) in self.names]

    def named(self, values: Sequence[Tensor | None]) -> Named:
        return {name: x for name, x in zip(self.names, values, strict=False) if x is not None}

    def operands(self, tensors: Named) -> Operands:
        operands = self.settings | {name: x for name, x in tensors.items() if name in TENSORS}
        if "functions" in operands:
            operands["tables"] = [tensors[name] for name in self.tables]
        return operands

    def along(self, directions: Named) -> tuple[Pass, Named]:
        """With one more step, and the directions under the names that it gives them."""
        step = {name: f"{name}'{len(self.steps) + 1}" for name in directions}
        return replace(self, steps=(*self.steps, step)), {step[n]: x for n, x in directions.items()}

    def shape_of(self, name: str, tensors: Named) -> tuple[int, ...]:
        """Of one of its tensors or results."""
        q, base = tensors["q"], base_of(name)
        if base in tensors:
            return tuple(tensors[base].shape)
        if base == "out":
            return (*q.shape[:-1], tensors["v"].shape[-1])
        rows = lse_shape_of(q.shape, self.settings.get("layout"))
        return rows if base == "lse" else (*rows, 2)


def _table(place: int) -> str:
    """As `operands.differentiable` names the tables of both functions."""
    return table_name("score_mod", place)
