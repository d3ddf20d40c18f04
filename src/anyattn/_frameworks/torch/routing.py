"""The calls that PyTorch has to see: with gradients, under autocast, compiled or traced."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from anyattn._core.arrays import Array
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._frameworks.torch import derivatives, flops, operators, private, tensors
from anyattn._frameworks.torch.operands import (
    Operands,
    convert,
    differentiable,
    encode,
    flatten,
    given_in,
    is_plain,
    trace,
)
from anyattn._frameworks.torch.subclasses import ORDINARY, is_fake, is_sharded, with_values
from anyattn._problem.options import FUNCTIONS, OPTIONS, PLACES, Arguments, Kind, replaced

_CAN_TAPE = torch.torch_version.TorchVersion(torch.__version__) >= "2.13"
"""In 2.9, Dynamo leaves the tape's mode on after a graph break. Releases between are untried."""
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN_TYPES = {Kind.TENSOR: Tensor, Kind.NUMBER: float, Kind.FLAG: bool, Kind.LAYOUT: str}


def autocast(arguments: Arguments) -> Arguments:
    """Casts q, k and v. Other options keep their precision, which costs the kernels nothing."""
    q, k, v = arguments.q, arguments.k, arguments.v
    if not all(isinstance(tensor, Tensor) for tensor in (q, k, v)):
        return arguments
    # As in PyTorch, `out` fixes the types. Casting pages would copy every sequence's cache.
    if arguments.out is not None or arguments.block_table is not None:
        return arguments
    device = q.device.type
    if q.dtype not in _AUTOCAST_DTYPES or device == "meta" or not torch.is_autocast_enabled(device):
        return arguments
    dtype = torch.get_autocast_dtype(device)
    q, k, v = [x.to(dtype) if x.dtype in _AUTOCAST_DTYPES else x for x in (q, k, v)]
    return arguments._replace(q=q, k=k, v=v)


def with_score_mod_traced(arguments: Arguments) -> Arguments:
    """Only its trace tells whether a function captures something that needs a gradient."""
    function = trace("score_mod", arguments[PLACES["score_mod"]], arguments[0])
    return replaced(arguments, {"score_mod": function})


def learns(arguments: Arguments) -> bool:
    """Whether the traced `score_mod` has a table that PyTorch must follow."""
    return not all(table.address for table in arguments.score_mod.tables)


def is_needed(arguments: Arguments) -> bool:
    """Whether the operator may serve a call that could not be run on its tensors' memory."""
    given = [each for each in arguments if isinstance(each, Tensor)]
    return isinstance(arguments.q, Tensor) and (
        tensors.records_gradients(given)
        or private.transforms()
        or any(tensors.tangent_of(each) is not None for each in given)
        or private.fx_is_tracing()
        or private.in_fake_mode()
        or any(map(is_fake, given))
        or (private.dispatch_modes() > 0 and arguments.out is None)
    )


def attend_unwatched(arguments: Arguments) -> Any:
    """For an eager call whose q needs a gradient."""
    if _are_plain(*map(type, arguments)) and not (arguments.dropout_p or arguments.return_lse):
        q, k, v = arguments[:3]
        if not (q.is_meta or k.is_meta or v.is_meta):
            return operators.attend_plainly(arguments, q, k, v)
    return attend(arguments)


@lru_cache(maxsize=256)
def _are_plain(*types: type) -> bool:
    return all(
        kind is _PLAIN_TYPES.get(option.kind) or (kind is type(None) and option.kind != Kind.TENSOR)
        for kind, option in zip(types, OPTIONS.values(), strict=True)
    )


def shown_to_profiler(run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
    """Under the operator's name, but without the time that the operator itself would add."""
    with torch.profiler.record_function("anyattn::attention"):
        return run(arguments)


def attend(arguments: Arguments) -> Any:
    """For a call made in eager mode, or by a tracer that runs Python as it is."""
    given = given_in(arguments)
    if type(arguments.q) is not Tensor and is_sharded(arguments.q):
        from anyattn._frameworks.torch import sharded

        return sharded.attend(given, attend)
    if exports_to_onnx():
        from anyattn._frameworks.torch import onnx_export

        return onnx_export.attend(given)
    _check_supported(given)
    if private.dispatch_modes():
        flops.register()
    # A subclass's own dispatch would be handed the operator, and knows nothing of it.
    if _has_subclasses(given):
        given = {name: with_values(name, value) for name, value in given.items()}
    # Under vmap a scale may differ between the examples, and hide that it needs a gradient.
    is_transformed = isinstance(given.get("scale"), Tensor) and private.transforms()
    if is_transformed or _learns_scale(given):
        given["q"], held = with_learned_scale(given["q"], given["scale"])
        if is_transformed or is_fake(held):
            if "q_scale" in given:  # Either factor may be too narrow to hold the product.
                wide = torch.promote_types(given["q"].dtype, torch.float32)
                q_scale = torch.as_tensor(given["q_scale"], dtype=wide, device=given["q"].device)
                held = held.to(wide) * q_scale
            given |= {"q_scale": held, "scale": 1.0}
        else:
            given["scale"] = held.item()
    operands = encode(given) if is_plain(given) else convert(given)
    if not private.is_transforming():
        return _run(operands)
    out, lse, _ = derivatives.attend(operands)
    return (out, lse) if operands.get("return_lse") else out


def _learns_scale(given: dict[str, Any]) -> bool:
    scale = given.get("scale")
    are_tensors = isinstance(scale, Tensor) and isinstance(given["q"], Tensor)
    return are_tensors and tensors.needs_gradient(given["scale"])


def with_learned_scale(q: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """A q and a constant scale that give the same scores, and pass the gradient on to `scale`.

    q is multiplied by exactly 1, or by 0 if that is the scale, so it is never rounded.
    """
    if scale.numel() != 1:
        raise InputError(f"scale must be one number, got shape {tuple(scale.shape)}")
    scale = scale.reshape(())
    held = torch.where(scale == 0, 1, scale.detach())
    wide = q.to(torch.promote_types(q.dtype, torch.float32))
    finite = torch.where(wide.isfinite(), wide, 0)  # Padding may hold NaN.
    return (wide + (scale / held - 1) * finite).to(q.dtype), held


def exports_to_onnx() -> bool:
    """PyTorch's flag is the whole process's, but only the exporting thread has fake tensors."""
    return private.in_fake_mode() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def attend_in_graph(arguments: Arguments) -> Any:
    """For a call that dynamo is reading. None if it has to run outside the graph."""
    given = given_in(autocast(arguments))
    functions = {name: given.pop(name) for name in FUNCTIONS if name in given}
    if _learns_scale(given) and "q_scale" not in given:
        given["q"], given["q_scale"] = with_learned_scale(given["q"], given["scale"])
        given["scale"] = 1.0
    if not is_plain(given) or _has_subclasses(given):
        return None
    # Asked last, since dynamo records the question, and would make a graph of it alone.
    if private.transforms() or private.in_forward_mode():
        return None
    if _CAN_TAPE and not is_plain(functions):
        from anyattn._frameworks.torch.taping import taped

        functions = {"score_mod": taped(functions, given["q"])}
    return _run(encode(given | functions)) if is_plain(functions) else None


def _run(operands: Operands) -> Any:
    leaves = differentiable(operands).values()
    trains = tensors.records_gradients(leaves)
    if trains and not (torch.compiler.is_compiling() or private.fx_is_tracing()):
        return operators.attend_eagerly(operands, *leaves)
    out, lse, _ = operators.attention(*flatten({**operands, "keep_stats": trains}))
    return (out, lse) if operands.get("return_lse") else out


def _check_supported(given: dict[str, Any]) -> None:
    if private.transforms() and private.functionalizes():
        raise UnsupportedError("q is under torch.func.functionalize; use torch.export")
    if private.jit_is_tracing():
        raise UnsupportedError("q is being traced by torch.jit.trace; use torch.export")
    tables = getattr(given.get("score_mod"), "tables", ())
    values = (*given.values(), *(table.owner for table in tables if type(table) is Array))
    if "out" in given:
        cause = (
            "with gradients"
            if tensors.records_gradients(values)
            else "while tracing or transforming"
        )
        raise UnsupportedError(f"out cannot be used {cause}; take the returned tensor instead")
    if "block_table" in given and tensors.records_gradients(values):
        raise UnsupportedError(
            "paged_attention has no gradients; call it under torch.no_grad(), and train with "
            "attention or varlen_attention"
        )


def _has_subclasses(given: dict[str, Any]) -> bool:
    for value in given.values():
        if type(value) not in ORDINARY and isinstance(value, Tensor):
            return True
    return False
