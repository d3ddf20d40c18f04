"""The way from a call that needs no gradient to its result.

On the CPU, generated code reads the arguments and gives their structure. A structure that has been
seen before has its kernels at hand, whatever the shapes. Any other call is validated in Python.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from anyattn._backends import dispatch
from anyattn._backends.cpu import captures
from anyattn._backends.cpu.captures import Block
from anyattn._backends.cpu.entry import give_back, raise_any_fault, take_frame
from anyattn._backends.cpu.kernels import Kernels
from anyattn._call.adapters import framework_of
from anyattn._call.parsing import borrow, parsed, parsers
from anyattn._call.preparing import Call, prepare_call
from anyattn._core.arrays import Array
from anyattn._core.dtypes import DType
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._expr.trace import MaskBase
from anyattn._jit.runtime.threads import get_num_threads
from anyattn._problem.options import PLACES, Arguments, Kind, names_of
from anyattn._problem.scores import may_index_out_of_range

Taker = Callable[[Arguments, list[Any]], ModuleType | None]
"""Is shown the arguments that need parsing, and gives the adapter that must have the call."""
Rule = Callable[[Arguments], Callable[[Any], Any] | None]
"""Is asked once for each structure how to make the result from q. None turns such calls down."""

SETTINGS = slice(-len(names_of(Kind.SETTING)), None)
_OUT, _MASK_MOD = PLACES["out"], PLACES["mask_mod"]
_MOST_STRUCTURES = 1024


@dataclass(frozen=True, slots=True)
class _Warm:
    kernels: Kernels
    address: int
    out_dtype: DType
    lse_dtype: DType | None
    empty_like: Callable[[Any], Any] | None
    """Present if the result is all that is returned, and differs from q only in its values."""


_warm: dict[tuple[Any, ...], _Warm] = dispatch.by_structure


def infer(given: tuple[Any, ...], like: Any, taker: Taker | None = None) -> Any:
    """`given` is in the order of `Arguments`. The results are of the kind that `like` is."""
    frame = take_frame()
    structure, arguments, values, block = frame.read(given), given, None, None
    if type(structure) is not int:
        pass
    elif structure == 1 << _MASK_MOD and (block := _block_of(given[_MASK_MOD])):
        structure = frame.read((*given[:_MASK_MOD], block, *given[_MASK_MOD + 1 :]))
    elif structure:
        arguments = tuple.__new__(Arguments, given)
        if taker and (adapter := taker(arguments, [given[it[0]] for it in parsers(structure)])):
            give_back(frame)
            return adapter.attend(arguments)
        arguments = parsed(arguments, structure)
        structure, values = frame.read_parsed(arguments)
    key = None if type(structure) is int else (structure, arguments[SETTINGS])
    warm = _warm.get(key)  # type: ignore[arg-type]
    if warm is None:
        give_back(frame)
        return _infer_cold(Arguments._make(arguments), like, given[_OUT], key)

    if empty_like := warm.empty_like:
        out, lse = empty_like(like), None
    elif arguments[_OUT] and not warm.lse_dtype:
        out = lse = None
    else:
        framework, (out_shape, lse_shape) = framework_of("q", like), frame.result_shapes()
        out = None if arguments[_OUT] else framework.allocate(warm.out_dtype, out_shape)
        lse = warm.lse_dtype and framework.allocate(warm.lse_dtype, lse_shape)
    threads = get_num_threads()
    status = frame.launch(warm.address, threads, out, lse)
    if status:
        owners = (arguments, values, block)
        if not frame.finish(status, warm.kernels, (threads, out, lse), owners, like):
            return _infer_cold(Arguments._make(arguments), like, given[_OUT], None)
    give_back(frame)
    if values:
        raise_any_fault(arguments, values)
    return out if empty_like else _finished(like, out, lse, given[_OUT])


def infer_by_rule(given: tuple[Any, ...], rule: Rule) -> Any:
    """The shortest way, for a caller whose own checks would cost as much as a tiny call.

    Gives None unless the rule takes the call, and it is warm, valid and needs no parsing.
    """
    frame = take_frame()
    key = (frame.read(given), rule)
    out, warm = None, _warm.get(key)
    if warm:
        out, threads = warm.empty_like(q := given[0]), get_num_threads()  # type: ignore[misc]
        status = frame.launch(warm.address, threads, out, None)
        if status and not frame.finish(status, warm.kernels, (threads, out, None), given, q):
            return None
    give_back(frame)
    if warm is None and type(key[0]) is bytes:
        empty_like = rule(arguments := Arguments._make(given))
        with suppress(InputError, UnsupportedError):
            remember(key, _warm_of(prepare_call(arguments), empty_like) if empty_like else False)
    return out


def _block_of(mask: Any) -> Block | None:
    """The captures of a ready-made mask that reads no table, and so needs no more parsing.

    For any other mask they are None or empty.
    """
    kept = isinstance(mask, MaskBase) and mask._kept
    if not kept or kept.arrays:
        return None
    if kept.captures is None:
        function = kept.of(mask, borrow)
        kept.captures = b"" if function.tables else captures.pack(function)
    return Block(kept.captures)  # A copy, since the scheduler writes to it.


def check(arguments: tuple[Any, ...]) -> None:
    """Raises what `infer` would for a call without functions, and runs nothing."""
    frame = take_frame()
    structure = frame.read(arguments)
    warm = type(structure) is bytes and _warm.get((structure, arguments[SETTINGS]))
    is_accepted = warm and frame.launch(warm.address, -1, None, None) >= 0
    give_back(frame)
    if not is_accepted:
        prepare_call(Arguments._make(arguments))


def _infer_cold(arguments: Arguments, like: Any, out: Any, key: tuple[Any, ...] | None) -> Any:
    call = prepare_call(arguments)
    problem, empty_like = call.problem, None
    is_like_q = problem.out[:2] == problem.q[:2] and not (call.out or problem.lse_shape)
    if key and is_like_q and type(arguments.q) is not Array:
        empty_like = framework_of("q", like).allocator_like(like)
    if key and (warm := _warm_of(call, empty_like)):
        remember(key, warm)
    return run(call, like, out)


def _warm_of(call: Call, empty_like: Callable[[Any], Any] | None) -> _Warm | None:
    problem, plan = call.problem, call.native_plan
    if plan is None:
        return None
    kernels, lse_dtype = plan.kernels, problem.sum_dtype if problem.lse_shape else None
    return _Warm(kernels, kernels.address, problem.out.dtype, lse_dtype, empty_like)


def remember(key: tuple[Any, ...], warm: Any) -> None:
    if len(_warm) >= _MOST_STRUCTURES:
        _warm.clear()
    _warm[key] = warm


def run(call: Call, like: Any, given_out: Any = None) -> Any:
    """The results of a prepared call."""
    problem, plan, inputs, out = call
    framework, device, lse_shape = framework_of("q", like), problem.q.device, problem.lse_shape
    lse = framework.allocate(problem.sum_dtype, lse_shape, device) if lse_shape else None
    if out is None:
        out = framework.allocate(problem.out.dtype, problem.out_shape, device)
    elif inputs.validate and may_index_out_of_range(problem, inputs):
        # An index out of range must not leave `out` half written.
        aside = framework.allocate(problem.out.dtype, problem.out_shape, device)
        trial = prepare_call(inputs)
        trial.plan.run(trial.inputs, aside, lse)
        if device == "cpu":  # Only a kernel can write every kind of device array.
            out.to_numpy()[...] = aside.to_numpy()
            return _finished(like, out, lse, given_out)
    plan.run(inputs, out, lse)
    return _finished(like, out, lse, given_out)


def _finished(like: Any, out: Any, lse: Array | None, given_out: Any) -> Any:
    result = framework_of("q", like).finish(out, like) if given_out is None else given_out
    return (result, framework_of("q", like).finish(lse, like)) if lse else result
