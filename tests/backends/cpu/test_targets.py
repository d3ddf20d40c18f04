"""Kernels for other processors: their tiles run here, and their machine code is read."""

import re

import pytest
from support import assert_matches_reference, random_mask, random_qkv
from targets import FOREIGN, program_of, runnable, use_target

import anyattn
from anyattn import api
from anyattn.codegen import compiler
from anyattn.runtime.job import Job
from anyattn.runtime.pool_kernel import PoolProgram

MULTIPLY_ADD = {
    "plain": r"mulps\s.*%xmm",
    "avx2": r"vfmadd\d+ps\s.*%ymm",
    "avx512": r"vfmadd\d+ps\s.*%zmm",
    "neon": r"fmla(\.4s|\s+v\d+\.4s)",
}


@pytest.mark.parametrize(
    ("name", "dtype", "mask_dtype"),
    [
        ("plain", "float32", "bool"),
        ("plain", "float16", "float16"),
        ("plain", "float64", None),
        ("avx512", "float32", "float32"),
        ("avx512", "float64", None),
        ("neon", "bfloat16", "bool"),
    ],
)
def test_other_tile_shapes_give_the_right_answer(name, dtype, mask_dtype, queries):
    shape = {"batch": 2, "heads": 4, "kv_heads": 2, "head_size": 20, "value_size": 35}
    inputs = random_qkv(queries, 601, dtype=dtype, **shape)
    mask = mask_dtype and random_mask((queries, 601), mask_dtype)
    with use_target(runnable(name)):
        assert anyattn.explain(*inputs).target.startswith(name)
        for options in ({}, {"causal": True, "kv_lengths": [530, 3]}, {"window": (150, 1)}):
            assert_matches_reference(*inputs, mask=mask, return_lse=True, **options)


def functions_in(assembly):
    """Mach-O puts an underscore before each name."""
    parts = re.split(r"^_?([a-z]\w+):.*$", assembly, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def assert_self_contained(assembly):
    """No call leaves the object: a process may lack libm, compiler-rt and stack probes."""
    calls = r"^\s+(?:callq?|jmpq?|bl|b)\s+|movabsq\s+\$"
    names = set(re.findall(rf"(?:{calls})([A-Za-z_][\w$]*)", assembly, flags=re.MULTILINE))
    assert names <= set(re.findall(r"^([\w$]+)[:@]", assembly, flags=re.MULTILINE))
    assert not re.search(r"@GOT|:got:", assembly)


def programs_run(target, *inputs, **options):
    programs = []
    with use_target(target), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "run", lambda job, *_: programs.append(job.program))
        api.attention(*inputs, **options)
    return programs


@pytest.mark.parametrize("name", FOREIGN)
def test_real_targets_multiply_in_their_widest_vectors(name, queries):
    target = FOREIGN[name]
    inputs = random_qkv(queries, 100, head_size=64, dtype="float16")
    with use_target(target):
        program = program_of(*inputs, mask=random_mask((queries, 100), "bfloat16"))
    assembly = compiler.assembly(program, target)
    assert_self_contained(assembly)
    products = {it: code for it, code in functions_in(assembly).items() if "multiply_" in it}
    assert len(products) >= 2
    assert [
        it for it, code in products.items() if not re.search(MULTIPLY_ADD[target.name], code)
    ] == []


@pytest.mark.parametrize("name", ["plain", "avx512-windows", "neon-macos"])
def test_float64_beside_half_types_and_the_pool_need_no_library(name):
    inputs = random_qkv(1, 100, dtype="float64", kv_dtype="float16")
    options = {"mask": random_mask((1, 100), "float16"), "out_dtype": "float16"}
    programs = programs_run(FOREIGN[name], *inputs, **options)
    assert programs
    for program in (*programs, PoolProgram()):
        assert_self_contained(compiler.assembly(program, FOREIGN[name]))
