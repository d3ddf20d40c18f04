"""Runs exported modules on their target's device, for the benchmark and the tuner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from anyattn._backends.iree import BACKEND
from anyattn._backends.iree.building import draft, signature_of
from anyattn._backends.iree.compiler import INSTALL, is_installed
from anyattn._backends.iree.kernel import cached_binary, load
from anyattn._backends.iree.targets import Target
from anyattn._backends.iree.tuning import TuningSpec
from anyattn._backends.protocol import Backend, Explanation, Tiles
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._jit.named_targets import named_target
from anyattn._jit.target import host_target
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments

_GPU_DRIVERS = {"amd": "hip", "nvidia": "cuda"}
_SCALES = ("q_scale", "k_scale", "v_scale")


def modules_for(target: Target) -> Backend:
    name = host_target() if target.name == "cpu" else target.name
    return replace(
        BACKEND,
        options=frozenset({"scale", "causal", "mask", *_SCALES}),
        stage=partial(_Module, target),
        computes_on_host=target.family == "cpu",
        why_not_here=lambda device: _why_no_device(target),
        device_name=lambda device: f"modules for {name}",
    )


class _Module:
    def __init__(self, target: Target, problem: Problem, tiles: Tiles) -> None:
        self._target, self._problem, self._signature = target, problem, signature_of(problem)
        try:
            self._draft = draft(self._signature, target, TuningSpec(**vars(tiles)))
        except InputError as error:  # The tuner tries tiles that may not fit the instruction.
            raise UnsupportedError(str(error)) from None

    def load(
        self, inputs: Arguments, threads: int
    ) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
        from iree import runtime

        device, signature = _device(self._target.family, threads), self._signature
        main = load(cached_binary(self._draft.source, self._draft.flags(self._target)), device)

        def host(name: str) -> Any:
            return getattr(inputs, name).to_numpy(self._problem.forms[name])

        arrays = [host(name) for name in "qkv"]
        if signature.mask:
            index = tuple(slice(None) if axis in signature.mask_axes else 0 for axis in "bh")
            arrays.append(host("mask")[index])
        if signature.qkv_scales:
            scales = (host(name).flat[0] if getattr(inputs, name) else 1 for name in _SCALES)
            arrays += [np.array(it, np.float32) for it in scales]
        moved = [runtime.asdevicearray(device, np.array(it, order="C")) for it in arrays]
        return partial(main, *moved), lambda result: np.array(result.to_host())

    def explain(self, inputs: Arguments) -> Explanation:
        lowering = self._draft.lowering
        if not lowering:
            raise UnsupportedError(f"on {self._target.name}, IREE chooses the tiles of this dtype")
        return Explanation(
            backend=BACKEND.name,
            kernel="attention",
            target=self._target.name,
            threads=lowering.warps_m * lowering.warps_n * self._target.warp_size,
            tiles=Tiles(lowering.block_q, lowering.block_kv),
            vector_widths={},
            skipped=0,
        )


def _why_no_device(target: Target) -> str | None:
    if not is_installed("runtime"):
        return f"--target until {INSTALL} has been run"
    lacking = f"timing modules for {target.name} here, as"
    if target.family == "cpu":
        wanted, host = named_target(None if target.name == "cpu" else target.name), host_target()
        needed = {it for it in wanted.features.split(",") if it.startswith("+")} - {"+neon"}
        runs = wanted.triple == host.triple and needed <= set(host.features.split(","))
        return None if runs else f"{lacking} this machine is {host.architecture} {host}"
    try:
        _device(target.family, 1)
    except (RuntimeError, ValueError):
        return (
            f"{lacking} IREE's runtime finds no {_GPU_DRIVERS[target.family]} device; "
            "`anyattn export mlir` compiles them without one"
        )
    return None


def _device(family: str, threads: int) -> Any:
    if family in _GPU_DRIVERS:
        return _opened(_GPU_DRIVERS[family], 0)
    return _opened("local-task", threads) if threads > 1 else _opened("local-sync", 0)


@cache
def _opened(driver: str, threads: int) -> Any:
    """A driver of its own, as IREE's shared one keeps the number of threads that it began with."""
    from iree import runtime

    if threads:
        runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    return runtime._binding.create_hal_driver(driver).create_default_device()
