"""Asks the frameworks whether a call is theirs to record or differentiate, and if not runs it."""

from __future__ import annotations

from sys import modules
from typing import Any

from anyattn._call.adapters import adapter
from anyattn._call.inference import infer
from anyattn._call.parsing import parsed
from anyattn._call.preparing import Call, prepare_call
from anyattn._frameworks.jax import tracing as jax_tracing
from anyattn._problem.options import PLACES, Arguments

_SCORE_MOD = PLACES["score_mod"]


def attend(arguments: tuple[Any, ...]) -> Any:
    """`arguments` are in the order of `Arguments`."""
    torch = modules.get("torch")
    if torch is not None:
        # torch.compile would rewrite the code below without seeing what the addresses point to.
        if torch.compiler.is_dynamo_compiling():
            return _attend_while_compiling(Arguments(*arguments))
        if arguments[_SCORE_MOD] is not None and isinstance(arguments[0], torch.Tensor):
            operator = adapter("torch.routing")
            arguments = operator.with_score_mod_traced(arguments)
            if operator.learns(arguments):
                return operator.attend(operator.autocast(arguments))
        if adapter("torch.private").is_watching():
            return _attend_while_watched(Arguments._make(arguments))
        # `_taker` would say so too, but only after the native entry had read the call in vain.
        if type(q := arguments[0]) is torch.Tensor:
            if q.requires_grad and torch.is_grad_enabled():
                return adapter("torch.routing").attend_unwatched(
                    tuple.__new__(Arguments, arguments)
                )
            if q.is_cuda:
                return adapter("torch.replays").infer(arguments, _infer)
    return infer(arguments, arguments[0], _taker)


def prepare_as_routed(arguments: Arguments) -> Call:
    """The call that `attend` would make, with PyTorch's autocast and its need for gradients."""
    torch = modules.get("torch")
    if torch is None:
        return prepare_call(arguments)
    operator, operands = adapter("torch.routing"), list(arguments)
    if arguments.score_mod is not None and isinstance(arguments.q, torch.Tensor):
        tables = operator.with_score_mod_traced(arguments).score_mod.tables
        operands += [table.owner for table in tables]
    trains = adapter("torch.tensors").records_gradients(operands)
    with torch.no_grad():
        return prepare_call(operator.autocast(arguments), training=trains)


def _infer(arguments: tuple[Any, ...]) -> Any:
    return infer(arguments, arguments[0], _taker)


def _taker(arguments: Arguments, unread: list[Any]) -> Any:
    if modules.get("torch") and adapter("torch.tensors").needs_operator(arguments, unread):
        return adapter("torch.routing")
    if modules.get("jax") and jax_tracing.needs_primitive(arguments, unread):
        return adapter("jax.routing")
    return None


def _attend_while_watched(arguments: Arguments) -> Any:
    operator = adapter("torch.routing")
    arguments = operator.autocast(arguments)
    taker = operator if operator.is_needed(arguments) else _taker(arguments, list(arguments))
    if taker:
        return taker.attend(arguments)
    if adapter("torch.private").profiles():
        return operator.shown_to_profiler(_infer_parsed, arguments)
    return _infer_parsed(arguments)


def _infer_parsed(arguments: Arguments) -> Any:
    # Parsing refuses a tensor that is being traced, which the native entry would take.
    return infer(parsed(arguments)._replace(out=arguments.out), arguments.q)


def _attend_while_compiling(arguments: Arguments) -> Any:
    from anyattn._frameworks.torch.eager import call_eagerly, exports_to_onnx
    from anyattn._frameworks.torch.routing import attend_in_graph

    result = None if exports_to_onnx() else attend_in_graph(arguments)
    return call_eagerly(attend, arguments) if result is None else result
