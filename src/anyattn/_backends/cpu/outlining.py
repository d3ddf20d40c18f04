"""Makes a step of a kernel a function of its own in the generated code."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from anyattn._jit.flow import function, subroutine
from anyattn._jit.ir import I64, Value

_Owner = TypeVar("_Owner")
_Arguments = ParamSpec("_Arguments")
_Flag = TypeVar("_Flag", Value, None)


def outlined(
    step: Callable[Concatenate[_Owner, _Arguments], _Flag],
) -> Callable[Concatenate[_Owner, _Arguments], _Flag]:
    """Positional arguments are passed at run time. Keywords are constants, and join the name.

    The owner has a `state` of values, from which `rebuilt(*state)` makes it again in the function.
    A step returns a flag, unless it is annotated to return None.
    """

    @wraps(step)
    def call(owner: Any, /, *arguments: Any, **constants: Any) -> Any:
        parts = (getattr(it, "__name__", str(it)) for it in (step, *constants.values()))
        name = "_".join(part.lstrip("_") for part in parts)
        state = owner.state

        def body(*values: Any) -> Any:
            return step(owner.rebuilt(*values[: len(state)]), *values[len(state) :], **constants)

        if step.__annotations__["return"] == "None":
            return subroutine(name, body, *state, *arguments)
        return function(name, lambda *values: body(*values).to(I64), *state, *arguments).differs(0)

    return call
