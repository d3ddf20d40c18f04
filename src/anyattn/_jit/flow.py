"""Variables, branches, loops and functions of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from anyattn._jit.ir import (
    I64,
    POINTER,
    Index,
    Operand,
    Type,
    Value,
    as_value,
    current,
    emit,
    emit_void,
    select,
)

# "no-builtins" stops LLVM from turning loops into calls of memset or memcpy.
_ATTRIBUTES = 'noinline nounwind "no-builtins" "prefer-vector-width"="512" align 64'


def stack_slot(type: Type, count: int = 1) -> Value:
    module = current()
    name = "%" + module.fresh_name()
    module.stack_slots.append(f"{name} = alloca {type}, i32 {count}")
    return Value(POINTER, name)


class Variable:
    """A value that branches and loops can change. LLVM keeps it in a register."""

    def __init__(self, initial: Index) -> None:
        initial = as_value(initial, I64)
        self.type = initial.type
        self._slot = stack_slot(self.type)
        self.set(initial)

    @property
    def value(self) -> Value:
        return emit(self.type, f"load {self.type}, {self._slot}")

    def set(self, value: Operand) -> None:
        value = as_value(value, self.type)
        if value.type != self.type:
            raise TypeError(f"a variable of {self.type} cannot hold {value.type}")
        emit_void(f"store {value}, {self._slot}")


def _jump_and_start(destination: str, label: str) -> None:
    emit_void(f"br label %{destination}\n{label}:")


def _branch(condition: Value, otherwise: str) -> None:
    taken = current().fresh_name()
    emit_void(f"br {condition}, label %{taken}, label %{otherwise}\n{taken}:")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    after = current().fresh_name()
    _branch(condition, after)
    yield
    _jump_and_start(after, after)


class Repeat:
    def __init__(self, after: str) -> None:
        self._after = after

    def only_while(self, condition: Value) -> None:
        """Leaves the loop here unless `condition` holds."""
        _branch(condition, self._after)


@contextmanager
def repeat() -> Iterator[Repeat]:
    """An endless loop, left through `only_while`."""
    top, after = current().fresh_name(), current().fresh_name()
    _jump_and_start(top, top)
    yield Repeat(after)
    _jump_and_start(top, after)


@contextmanager
def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Like `for index in range(start, stop, step)` with a positive step."""
    counter = Variable(start)
    with repeat() as passes:
        index = counter.value
        passes.only_while(index < stop)
        yield index
        counter.set(emit(I64, f"add nsw {index}, {as_value(step, I64).name}"))


def in_runs(start: Index, stop: Index, run: int, body: Callable[[Value, int], None]) -> None:
    """Covers a range by `body(index, count)`: whole runs of a power of two, then what is left.

    The rest is one shorter run if the range is known now, and single steps if not.
    """
    if isinstance(start, int) and isinstance(stop, int):
        rest = (stop - start) % run
        if stop - start >= run:
            with loop(start, stop - rest, run) as index:
                body(index, run)
        if rest:
            body(as_value(stop - rest, I64), rest)
        return
    whole = as_value(stop, I64) - ((as_value(stop, I64) - start) & (run - 1))
    with loop(start, whole, run) as index:
        body(index, run)
    if run > 1:
        with loop(whole, stop) as index:
            body(index, 1)


def last_where(count: Value, holds: Callable[[Value], Value]) -> Value:
    """Binary search for the last of `count` indices that holds. It must hold up to there."""
    low, high = Variable(0), Variable(count)
    with repeat() as search:
        search.only_while(low.value + 1 < high.value)
        middle = (low.value + high.value) >> 1
        is_later = holds(middle)
        low.set(select(is_later, middle, low.value))
        high.set(select(is_later, high.value, middle))
    return low.value


def define(
    name: str,
    parameters: Sequence[Type],
    body: Callable[..., Index | None],
    *,
    exported: bool = False,
    result: Type | None = None,
) -> None:
    """Adds a function. `body` gets its parameters, and returns its result if it has one."""
    module = current()
    outer = module.body, module.stack_slots
    module.body, module.stack_slots = [], []
    values = [Value(type, "%" + module.fresh_name()) for type in parameters]
    returned = body(*values)
    emit_void("ret void" if returned is None else f"ret {as_value(returned, result or I64)}")
    linkage = "dso_local " if exported else "internal "
    header = f"define {linkage}{result or 'void'} @{name}({', '.join(map(str, values))})"
    lines = [f"{header} {_ATTRIBUTES} {{", *module.stack_slots, *module.body, "}"]
    module.functions[name] = "\n".join(lines)
    module.body, module.stack_slots = outer


def leave_with(result: Index) -> None:
    """Returns from the function that is being defined."""
    emit_void(f"ret {as_value(result, I64)}\n{current().fresh_name()}:")


def require(condition: Value, otherwise: Index) -> None:
    """Returns `otherwise` from the function unless `condition` holds."""
    with when(~condition):
        leave_with(otherwise)


def subroutine(name: str, body: Callable[..., None], *arguments: Index) -> None:
    """Runs `body(*arguments)` as a function of its own, written once for each name.

    A hot loop then has every register to itself, and its name shows in profiles and assembly.
    """
    call(*_defined(name, body, arguments, None))


def function(name: str, body: Callable[..., Index], *arguments: Index) -> Value:
    """A subroutine that returns an integer."""
    return result_of(I64, *_defined(name, body, arguments, I64))


def _defined(
    name: str, body: Callable[..., Index | None], arguments: Sequence[Index], result: Type | None
) -> list[Value]:
    values = [as_value(argument, I64) for argument in arguments]
    if name not in current().functions:
        define(name, [value.type for value in values], body, result=result)
    return [Value(POINTER, f"@{name}"), *values]


def call(function: Value, *arguments: Value) -> None:
    """Calls a function by address with the C convention, dropping any result."""
    emit_void(f"call void {function.name}({', '.join(map(str, arguments))})")


def result_of(type: Type, function: Value, *arguments: Value) -> Value:
    """Calls a function by address with the C convention."""
    return emit(type, f"call {type} {function.name}({', '.join(map(str, arguments))})")
