"""Asks the frameworks whether a call is theirs to record or differentiate, and if not runs it."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from sys import modules
from types import ModuleType
from typing import Any

from anyattn.api.inference import infer
from anyattn.api.parsing import parsed
from anyattn.frameworks import jax_tracing
from anyattn.problem.arguments import Arguments

_module = cache(import_module)
_TENSORS = "anyattn.frameworks.torch_tensors"


def attend(arguments: Arguments) -> Any:
    torch = modules.get("torch")
    if torch is not None:
        # torch.compile would rewrite the code below without seeing what the addresses point to.
        if torch.compiler.is_dynamo_compiling():
            return _attend_while_compiling(arguments)
        if _module(_TENSORS).is_watching():
            return _attend_while_watched(arguments)
    return infer(arguments, arguments[0], _taker)


def _taker(arguments: Arguments, unread: list[Any]) -> ModuleType | None:
    if modules.get("torch") and _module(_TENSORS).needs_operator(arguments.q, unread):
        return _module("anyattn.api.pytorch")
    if modules.get("jax") and jax_tracing.needs_primitive(arguments, unread):
        return _module("anyattn.api.jax")
    return None


def _attend_while_watched(arguments: Arguments) -> Any:
    adapter = _module("anyattn.api.pytorch")
    arguments = adapter.autocast(arguments)
    taker = adapter if adapter.is_needed(arguments) else _taker(arguments, list(arguments))
    if taker:
        return taker.attend(arguments)
    # Parsing refuses a tensor that is being traced, which the native entry would take.
    return infer(parsed(arguments)._replace(out=arguments.out), arguments.q)


def _attend_while_compiling(arguments: Arguments) -> Any:
    from anyattn.api.pytorch import attend_in_graph
    from anyattn.frameworks.torch_compile import call_eagerly

    result = attend_in_graph(arguments)
    return call_eagerly(attend, arguments) if result is None else result
