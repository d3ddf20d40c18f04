"""Runs each kind of bfloat16 product on the host: on its hardware, or else emulated."""

import ctypes
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
from optional import require_program
from targets import runnable, use_target

from anyattn._backends.cpu import mma
from anyattn._backends.cpu.register_tiles import RegisterTile
from anyattn._jit import amx, neon
from anyattn._jit.ir import fma, matched
from anyattn._jit.target import host_target
from anyattn._jit.vectors import shuffle


def _add_pair_products(left, right, sums):
    """`vdpbf16ps` as two multiply-adds."""
    bits = [it.reinterpreted(sums.type.as_int) for it in matched(left, right, sums)[:2]]
    for halves in ([it & -(1 << 16) for it in bits], [it << 16 for it in bits]):
        sums = fma(*(it.reinterpreted(sums.type) for it in halves), sums)
    return sums


def _add_matrix_product(left, right, sums):
    """BFMMLA as two products of pairs. test_neon.py runs the real one."""
    for step in range(2):
        rows = shuffle(left, left, [step + at for at in (0, 0, 2, 2)])
        sums = _add_pair_products(rows, shuffle(right, right, [step, step + 2] * 2), sums)
    return sums


_EMULATED_PAIRS = replace(
    mma.BFLOAT16_PAIRS,
    tiles={name: (rows, 2) for name, (rows, _) in mma.FMA.tiles.items()},
    runs_on=lambda target: True,
    new_tile=partial(RegisterTile, _add_pair_products),
)


@contextmanager
def bfloat16_pairs():
    with pytest.MonkeyPatch.context() as patch, use_target(host_target()):
        patch.setattr(mma, "MMAS", (mma.BFLOAT16_PAIRS, _EMULATED_PAIRS, mma.FMA))
        yield


@contextmanager
def bfmmla():
    with pytest.MonkeyPatch.context() as patch, use_target(runnable("neon")):
        if not neon.multiplies_matrices(host_target()):
            patch.setattr(neon, "add_matrix_product", _add_matrix_product)
            patch.setattr(mma, "MMAS", (replace(mma.BFMMLA, runs_on=lambda target: True), mma.FMA))
        yield


@cache
def _amx_emulator():
    source = Path(__file__).with_name("amx_emulator.c")
    with tempfile.TemporaryDirectory() as folder:
        command = [require_program("gcc"), "-O3", "-shared", "-fPIC", source, "-o", f"{folder}/amx"]
        subprocess.run(command, check=True)
        return ctypes.CDLL(f"{folder}/amx")


@contextmanager
def intel_amx():
    """Gives the target. Its real machine code runs, with AMX instructions trapped if need be."""
    host = host_target()
    if amx.is_in(host) and amx.request_permission():
        with use_target(host):
            yield host
        return
    if amx.is_in(host) or (sys.platform, host.architecture) != ("linux", "x86_64"):
        pytest.skip("needs AMX, or x86-64 Linux without it")
    target = replace(runnable("avx512"), features=f"{host.features},+amx-tile,+amx-bf16")
    _amx_emulator().start()
    try:
        with use_target(target):
            yield target
    finally:
        _amx_emulator().stop()


PRODUCTS = {"bfloat16 pairs": bfloat16_pairs, "AMX": intel_amx, "BFMMLA": bfmmla}
