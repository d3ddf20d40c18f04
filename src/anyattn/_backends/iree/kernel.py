"""The module behind `backend="iree"`: one block of rows against one run of keys.

It holds the online form of the attention op, which also returns each row's maximum and sum. K is
transposed, so that keys lie along the vector lanes.
"""

from __future__ import annotations

import hashlib
import math
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.iree.compiler import CompileError, compile_source
from anyattn._backends.iree.ir import Function, Tensor
from anyattn._backends.iree.targets import Target, find_target
from anyattn._backends.iree.tuning import SPARE_KEYS, Lowering, cpu_keys
from anyattn._backends.sizes import round_up
from anyattn._jit import cache
from anyattn._jit.target import host_target
from anyattn._problem.model import Problem

LOWEST = float(np.finfo(np.float32).min)
KEY_STEP = 16
"""A run of keys must be a multiple of this: IREE gives weight to the lanes past a ragged end."""
_LOOPS = ("b", "g", "m", "n", "k1", "k2")
_SIZE_STEP = 16
_GROUP = 3
"""Rows in one step. IREE keeps each of their numbers as a vector, so more crowd the cache."""

Floats = NDArray[np.float32]


class Spec(NamedTuple):
    """All that a compilation depends on."""

    head_size: int
    value_size: int
    masked: bool
    """Otherwise the mask is one row, which hides the padding."""
    softcap: bool
    keys: int | None = None
    """A fixed length of the run, which is faster. None takes any."""

    @classmethod
    def of(cls, problem: Problem) -> Spec:
        options = problem.options
        hides = problem.causal or problem.window != (None, None) or options.mask_mod
        return cls(
            round_up(problem.head_size, _SIZE_STEP),
            round_up(problem.value_size, _SIZE_STEP),
            bool(hides or problem.masks or options.alibi_slopes),
            bool(options.softcap),
        )

    def lowering(self, target: Target) -> Lowering:
        step = math.gcd(self.keys or KEY_STEP, cpu_keys(self.head_size, self.value_size))
        return Lowering(target, _GROUP, self.value_size, step)

    def source(self, target: Target) -> str:
        code = Function()
        rows, by_row = ("%b", "%groups", _GROUP), _LOOPS[:3]
        keys, columns = (self.keys, self.keys + SPARE_KEYS) if self.keys else ("%keys", "%columns")
        q = code.argument("q", (*rows, self.head_size), "f32")
        k = code.argument("k", ("%b", self.head_size, columns), "f32")
        v = code.argument("v", ("%b", keys, self.value_size), "f32")
        operands: list[tuple[Tensor, tuple[str, ...]]] = [
            (q, (*by_row, "k1")),
            (code.resized(k, (*k.shape[:2], keys)), ("b", "k1", "k2")),
            (v, ("b", "k2", "n")),
        ]
        if self.masked:
            operands.append((code.argument("mask", (*rows, keys), "f32"), (*by_row, "k2")))
        else:
            operands.append((code.argument("mask", (keys,), "f32"), ("k2",)))
        body = [f"%new = arith.mulf %score, {code.number(1)} : f32"]
        if self.softcap:
            cap = code.scalar_argument("cap")
            body = [  # The op's scores are in base 2.
                f"%natural = arith.mulf %score, {code.number(math.log(2))} : f32",
                "%unit = math.tanh %natural : f32",
                f"%capped = arith.mulf %unit, {cap} : f32",
                f"%new = arith.mulf %capped, {code.number(1 / math.log(2))} : f32",
            ]
        zero = code.number(0)
        # Unless some operand has them in another order, IREE joins g and m into one loop.
        swapped, by_place = ("%b", _GROUP, "%groups"), ("b", "m", "g")
        starts = [
            (code.filled((*rows, self.value_size), "f32", zero), (*by_row, "n")),
            (code.filled(swapped, "f32", code.number(LOWEST)), by_place),
            (code.filled(swapped, "f32", zero), by_place),
        ]
        results = code.attention(_LOOPS, operands, code.number(1), starts, body, [], is_tuned=True)
        return code.module(results, {"tuning": self.lowering(target).compilation_info(_LOOPS)})


def _in_groups(rows: Floats) -> Floats:
    """With the last group filled up, so that IREE needs no code for part of one."""
    if spare := -rows.shape[1] % _GROUP:
        filler = np.zeros((len(rows), spare, rows.shape[2]), np.float32)
        rows = np.concatenate((rows, filler), axis=1)
    return rows.reshape(len(rows), -1, _GROUP, rows.shape[2])


def _transposed(k: Floats) -> Floats:
    heads, keys, size = k.shape
    columns = np.empty((heads, size, keys + SPARE_KEYS), np.float32)
    columns[..., :keys] = k.swapaxes(1, 2)
    return columns


class Kernel:
    """Runs on the thread that calls it. IREE's own threads would not survive a fork."""

    def __init__(self, binary: bytes) -> None:
        self._binary = binary
        self._idle: deque[Any] = deque()

    def __call__(self, q: Floats, k: Floats, v: Floats, mask: Floats, *cap: Floats) -> list[Floats]:
        """The weighted values, row_max times log2(e), and row_sum."""
        arrays = (_in_groups(q), _transposed(k), v, _in_groups(mask) if mask.ndim > 1 else mask)
        try:
            function = self._idle.pop()
        except IndexError:  # A loaded module serves one thread at a time.
            function = load(self._binary, "local-sync")
        # Copies: freeing IREE's own while another thread runs the module corrupts 3.12's heap.
        sums, *others = [np.array(result.to_host()) for result in function(*arrays, *cap)]
        self._idle.append(function)
        results = (sums, *(it.swapaxes(1, 2) for it in others))
        return [it.reshape(len(q), -1, *it.shape[3:])[:, : q.shape[1]] for it in results]


def load(binary: bytes, device: Any) -> Any:
    """The `main` of a compiled module, on one of IREE's devices or that of a driver's name."""
    from iree import runtime

    config = runtime.Config(device) if isinstance(device, str) else runtime.Config(device=device)
    module = runtime.VmModule.copy_buffer(config.vm_instance, binary)
    return runtime.load_vm_module(module, config).main


def cached_binary(source: str, flags: Sequence[str]) -> bytes:
    inputs = (source, flags, host_target(), version("iree-base-compiler"))
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    binary = cache.read(key)
    if binary is None:
        try:
            binary = compile_source(source, flags).output
        except CompileError as error:
            raise error.kept_in_a_temporary_file() from None
        cache.write(key, binary)
    return binary


@lru_cache(maxsize=64)
def kernel_for(spec: Spec) -> Kernel:
    target = find_target("cpu")
    return Kernel(cached_binary(spec.source(target), spec.lowering(target).flags))
