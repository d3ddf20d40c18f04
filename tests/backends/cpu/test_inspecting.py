import re
from dataclasses import replace

import pytest

from anyattn import Tiles
from anyattn._backends.cpu import inspecting
from anyattn._backends.cpu.inspecting import blocks_in, inspect
from anyattn._jit.named_targets import named_target
from anyattn._problem.cases import parse_problem
from anyattn._problem.validate import validate

INNER = "spills in the products' inner loops"


def report_of(target, tiles=None):
    problem = validate(parse_problem("2x512x64x64x512xf32").request())
    return inspect(problem, tiles or Tiles(), target)


@pytest.mark.parametrize(
    ("target", "registers", "multiply_add"),
    [("avx2-windows", 16, r"vfmadd\d+ps\s.*%ymm"), ("arm64-apple-darwin", 32, "fmla")],
)
def test_a_report_reads_the_targets_assembly(target, registers, multiply_add):
    report = report_of(target, tiles=Tiles(block_kv=96))
    assert (report.kernel, report.plan[INNER]) == ("prefill", "0")
    assert "block_kv 96" in report.plan["tiles"]
    assert registers * 3 // 4 < report.registers <= registers
    assert "@llvm.fma" in report.code["llvm"]
    loops = [it for it in blocks_in(report.code["assembly"]) if it.in_innermost_loop]
    assert any("multiply_" in it.function and re.search(multiply_add, it.text) for it in loops)


def test_a_tile_too_large_for_the_registers_shows_as_spills(monkeypatch):
    """NEON's tile is made for 32 registers, and AVX2 has 16."""
    target = replace(named_target("avx2"), name="neon", registers=32)
    monkeypatch.setattr(inspecting, "named_target", lambda _: target)
    report = report_of("avx2")
    assert report.spills >= int(report.plan[INNER]) > 0
