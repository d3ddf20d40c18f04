"""Checks symbolic tensors as far as they are known, and adds the Mojo op to their graph."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from max.dtype import DType
from max.graph import DeviceRef, Graph, StaticDim, TensorType, TensorValue, ops

from anyattn._backends.cpu.c_library import FUNCTIONS, Library, library_for
from anyattn._core import checks, dtypes
from anyattn._core.arrays import Form
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._jit.loader import keep_forever, load
from anyattn._jit.target import host_target
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.validate import validate
from anyattn.integrations.max import _private

_OP = "anyattn_attention"
_MOJO_PACKAGE = Path(__file__).with_name("_mojo")


def add_attention(
    tensors: dict[str, Any],
    scale: Any,
    causal: Any,
    window: Any,
    layout: str,
    tiles: Any,
    via_host: Any,
) -> Any:
    _check_placement(tensors, checks.flag("via_host", via_host))
    q_form, k_form, v_form = _forms(tensors)
    problem = validate(
        Arguments(
            q_form,
            k_form,
            v_form,
            scale=None if scale is None else checks.finite_number("scale", scale),
            causal=checks.flag("causal", causal),
            window=None if window is None else checks.window(window),
            layout=layout,
        )
    )
    kernel = register(library_for(problem, tiles, host_target(), "attention"))
    q, v, host = tensors["q"], tensors["v"], DeviceRef.CPU()
    _private.import_op(Graph.current, _OP, _MOJO_PACKAGE)
    (out,) = ops.custom(
        _OP,
        device=host,
        values=[
            *(tensor.to(host) for tensor in tensors.values()),
            ops.constant(_settings(kernel, problem, q.rank, layout), DType.int64, host),
        ],
        out_types=[TensorType(DType[problem.out.dtype.name], [*q.shape[:-1], v.shape[-1]], host)],
    )
    return out.tensor.to(q.device)


def _check_placement(tensors: dict[str, Any], via_host: bool) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, TensorValue):
            raise InputError(
                f"{name} must be a max.graph.TensorValue, got {type(tensor).__name__}; "
                "for arrays, call anyattn.attention"
            )
        if not (via_host or tensor.device.is_cpu()):
            raise UnsupportedError(
                f"{name} is on {tensor.device}, and the MAX op runs only on the CPU; "
                "pass via_host=True to copy the tensors to the host and the result back"
            )


def _forms(tensors: dict[str, Any]) -> list[Form]:
    """An axis that is symbolic in any tensor counts as 1 in all. The op checks it as it runs."""
    unknown = set()
    for name, tensor in tensors.items():
        symbolic = {axis for axis, it in enumerate(tensor.shape) if not isinstance(it, StaticDim)}
        if tensor.rank - 1 in symbolic:
            raise InputError(
                f"the head size of {name} must be a number, since the kernel is compiled for it; "
                f"got {tensor.shape[-1]}"
            )
        unknown |= symbolic
    return [
        Form.contiguous(
            dtypes.by_name(tensor.dtype.name),
            tuple(1 if axis in unknown else int(it) for axis, it in enumerate(tensor.shape)),
        )
        for tensor in tensors.values()
    ]


def _settings(kernel: int, problem: Problem, rank: int, layout: str) -> Any:
    """The Mojo op's `Settings`."""
    letters = "sd" if rank == 2 else layout[-rank:]
    axes = [letters.find(letter) for letter in "bhs"]
    scale_bits = int(np.float64(problem.scale).view(np.int64))
    window = [-1 if side is None else side for side in problem.window]
    return np.array([kernel, *axes, scale_bits, problem.causal, *window], np.int64)


@cache
def register(library: Library) -> int:
    """Loads the library for good into the globals of Mojo's runtime, and returns its number.

    A graph holds only that number. An address would differ in each process, which would defeat
    MAX's cache of compiled graphs and make a saved one dangerous.
    """
    symbols = [f"{library.prefix}_{name}" for name in FUNCTIONS]
    addresses = list(load(library, host_target(), *symbols).values())
    entries = keep_forever((ctypes.c_void_p * len(addresses))(*addresses))
    name = keep_forever(f"anyattn {library.fingerprint}".encode())
    _private.insert_global(name, entries)
    return library.fingerprint
