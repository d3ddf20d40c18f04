"""What the shared suites do not show: compilations, the cache, threads and reports."""

import os
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from optional import require
from support import assert_accurate, assert_matches_reference, random_qkv

import anyattn
from anyattn import Tiles, UnsupportedError
from anyattn._backends import iree
from anyattn._backends.iree import compiler, execution, kernel
from anyattn._problem.cases import parse_problem
from anyattn._problem.validate import validate


@pytest.fixture(autouse=True)
def installed():
    require("iree.compiler")
    require("iree.runtime")


def test_one_compilation_serves_all_lengths_and_dtypes_and_a_later_process(monkeypatch):
    assert_matches_reference(*random_qkv(5, 9), backend="iree")
    kernel.kernel_for.cache_clear()
    monkeypatch.setattr(kernel, "compile_source", lambda *_: pytest.fail("it compiled again"))
    for queries, keys, dtype in ((1, 1025, "float32"), (257, 7, "float16"), (4, 8, "bfloat16")):
        arrays = random_qkv(queries, keys, batch=2, heads=3, head_size=11, dtype=dtype)
        assert_matches_reference(*arrays, backend="iree", return_lse=True)


@pytest.mark.parametrize(("causal", "rows"), [(True, (256, 256)), (False, (800, 266))])
def test_threads_share_the_rows_and_leave_the_bits_alone(causal, rows):
    arrays, results = random_qkv(800, 500), []
    for threads, block_q in zip((1, 3), rows, strict=True):
        anyattn.set_num_threads(threads)
        plan = anyattn.explain(*arrays, causal=causal, backend="iree")
        assert (plan.threads, plan.tiles.block_q) == (threads, block_q)
        results.append(assert_matches_reference(*arrays, causal=causal, backend="iree"))
    np.testing.assert_array_equal(*results)


def test_a_long_call_is_cut_into_whole_blocks_and_edges(monkeypatch):
    sizes, kernels, call = [], set(), kernel.Kernel.__call__

    def measured(self, *arrays):
        sizes.append(sum(it.size for it in arrays))
        kernels.add(self)
        return call(self, *arrays)

    monkeypatch.setattr(kernel.Kernel, "__call__", measured)
    monkeypatch.setattr(execution, "_SCORES_FOR_A_SECOND_KERNEL", 1100 * 1150)
    arrays = random_qkv(1100, 1150)
    expected = anyattn.attention(*arrays, causal=True, backend="reference", out_dtype="float64")
    assert_accurate(anyattn.attention(*arrays, causal=True, backend="iree"), expected)
    assert len(kernels) == 2
    assert max(sizes) < 100_000
    assert sum(sizes) < 0.85 * 1100 * 1150, "hidden blocks are skipped"


def test_an_error_on_another_thread_reaches_the_caller():
    anyattn.set_num_threads(2)
    table = anyattn.table(np.ones(500, bool))
    with pytest.raises(anyattn.InputError, match="out of range"):
        anyattn.attention(
            *random_qkv(512, 600), mask_mod=lambda b, h, i, j: table[i], backend="iree"
        )


def test_without_iree_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(compiler, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"anyattn\[iree\]"):
        anyattn.attention(*random_qkv(3, 1234), backend="iree")
    with pytest.raises(UnsupportedError, match=r"anyattn\[iree\]"):
        compiler.compile_source("module {}", ())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_time_out_ends_the_compiler_and_what_it_started(monkeypatch, tmp_path):
    program = tmp_path / "compiler"
    program.write_text("#!/bin/sh\nsleep 600 &\necho $!\nwait\n")
    program.chmod(0o700)
    monkeypatch.setattr(compiler, "_executable", lambda: str(program))
    with pytest.raises(compiler.CompileError, match="ended after 1 s") as failure:
        compiler.compile_source("", (), time_limit=1)
    child = Path(f"/proc/{int(failure.value.diagnostics.split()[-1])}/exe")
    deadline = time.monotonic() + 30
    while os.path.exists(child):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_failed_compilation_names_its_diagnostics(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(kernel.Spec, "source", lambda *_: "not MLIR")
    with pytest.raises(UnsupportedError, match="compiler failed") as failure:
        anyattn.attention(*random_qkv(2, 2, head_size=200), backend="iree")
    (kept,) = tmp_path.iterdir()
    assert str(kept) in str(failure.value)
    assert "error:" in kept.read_text()


def test_reports():
    problem = validate(parse_problem("2x256x16x16x256xf16", causal=True).request())
    gpu = iree.inspect(problem, Tiles(block_kv=64), "gfx942")
    assert (gpu.target, gpu.plan["block_kv"], gpu.spills) == ("gfx942", "64", 0)
    assert "v_mfma" in gpu.code["amdgcn"]
    cpu = iree.inspect(problem, Tiles(block_kv=64), "aarch64")
    assert (cpu.kernel, cpu.plan["tiles"]) == ("online_attention", "block_q 256, block_kv 64")
    assert "fmla" in cpu.code["assembly"]


def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--length=32", "--head-size=8", "--rounds=1"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "iree_speed.py"), None, "__main__")
    assert capsys.readouterr().out.count(" ms ") == 3
