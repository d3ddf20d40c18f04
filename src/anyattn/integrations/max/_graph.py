"""Checks symbolic tensors as far as they are known, and adds the Mojo op to their graph."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from max.driver import Accelerator, accelerator_count, is_virtual_device_mode
from max.dtype import DType
from max.graph import DeviceRef, Graph, StaticDim, TensorType, TensorValue, ops

from anyattn._backends import triton
from anyattn._backends.cpu.c_library import Library, library_for
from anyattn._backends.protocol import Tiles, checked_tiles
from anyattn._backends.triton.devices import TARGETS
from anyattn._core import checks, dtypes
from anyattn._core.arrays import Form
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._jit.loader import keep_forever
from anyattn._jit.target import host_target
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.validate import validate
from anyattn.integrations.max import _private
from anyattn.integrations.max._cuda import Launcher

_OP = "anyattn_attention"
_MOJO_PACKAGE = Path(__file__).with_name("_mojo")
_MANY_QUERIES = 4096
"""A symbolic number of queries gets the tiles of prefill."""


def add_attention(
    tensors: dict[str, Any],
    scale: Any,
    causal: Any,
    window: Any,
    layout: str,
    tiles: Any,
    via_host: Any,
) -> Any:
    device = _device_for(tensors, checks.flag("via_host", via_host))
    tiles = checked_tiles(tiles)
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
    if device.is_cpu():
        kernel = register(library_for(problem, tiles, host_target(), "attention"))
    else:
        launcher = _launcher(problem, tensors["q"], layout, tiles, device)
        kernel = launcher.fingerprint if is_virtual_device_mode() else register(launcher)
    q, v, host = tensors["q"], tensors["v"], DeviceRef.CPU()
    _private.import_op(Graph.current, _OP, _MOJO_PACKAGE)
    (out,) = ops.custom(
        _OP,
        device=device,
        values=[
            *(tensor.to(device) for tensor in tensors.values()),
            ops.constant(_settings(kernel, problem, q.rank, layout), DType.int64, host),
        ],
        out_types=[TensorType(DType[problem.out.dtype.name], [*q.shape[:-1], v.shape[-1]], device)],
    )
    return out.tensor.to(q.device)


def _device_for(tensors: dict[str, Any], via_host: bool) -> Any:
    for name, tensor in tensors.items():
        if not isinstance(tensor, TensorValue):
            raise InputError(
                f"{name} must be a max.graph.TensorValue, got {type(tensor).__name__}; "
                "for arrays, call anyattn.attention"
            )
        if not via_host and tensor.device != tensors["q"].device:
            raise InputError(
                f"{name} is on {tensor.device} and q on {tensors['q'].device}; move them to one"
            )
    return DeviceRef.CPU() if via_host else tensors["q"].device


def _launcher(problem: Problem, q: Any, layout: str, tiles: Tiles, device: Any) -> Launcher:
    gpu = Accelerator(device.id) if device.id < accelerator_count() else None
    target = gpu.architecture_name.rstrip("af") if gpu and gpu.api == "cuda" else None
    if target not in TARGETS:
        raise UnsupportedError(
            f"the MAX op has no kernel for {device}, which is "
            f"{gpu.architecture_name if gpu else 'not on this machine'}; "
            "pass via_host=True to copy the tensors to the host and the result back"
        )
    if not isinstance(q.shape[_letters(q.rank, layout).find("s")], StaticDim):
        problem = replace(problem, queries=_MANY_QUERIES)
    return Launcher(triton.standalone_kernel(problem, tiles, target), device.id)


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


def _letters(rank: int, layout: str) -> str:
    return "sd" if rank == 2 else layout[-rank:]


def _settings(kernel: int, problem: Problem, rank: int, layout: str) -> Any:
    """The Mojo op's `Settings`."""
    axes = [_letters(rank, layout).find(letter) for letter in "bhs"]
    scale_bits = int(np.float64(problem.scale).view(np.int64))
    window = [-1 if side is None else side for side in problem.window]
    return np.array([kernel, *axes, scale_bits, problem.causal, *window], np.int64)


@cache
def register(library: Library | Launcher) -> int:
    """Loads the library for good into the globals of Mojo's runtime, and returns its number.

    A graph holds only that number. An address would differ in each process, which would defeat
    MAX's cache of compiled graphs and make a saved one dangerous.
    """
    addresses = library.entries()
    entries = keep_forever((ctypes.c_void_p * len(addresses))(*addresses))
    name = keep_forever(f"anyattn {library.fingerprint}".encode())
    _private.insert_global(name, entries)
    return library.fingerprint
