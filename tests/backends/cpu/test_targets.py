"""Kernels for other processors: their tiles run here, and their machine code is read."""

import re

import pytest
from backends.cpu.widths import OTHER_X86
from support import assert_matches_reference, random_mask, random_qkv
from targets import FOREIGN, program_of, runnable, use_target

import anyattn
from anyattn._backends.cpu.binding import Binding
from anyattn._backends.cpu.bounds import Bounds
from anyattn._backends.cpu.inspecting import blocks_in, inspect
from anyattn._backends.cpu.masking import MaskScan
from anyattn._core.dtypes import BFLOAT16
from anyattn._jit import compiler
from anyattn._jit.named_targets import named_target
from anyattn._jit.runtime.pool import PoolProgram
from anyattn._problem.cases import Case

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
        (OTHER_X86, "float32", "float32"),
        (OTHER_X86, "float64", None),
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


def assert_self_contained(assembly):
    """No call leaves the object: a process may lack libm, compiler-rt and stack probes."""
    calls = r"^\s+(?:callq?|jmpq?|bl|b)\s+|movabsq\s+\$"
    names = set(re.findall(rf"(?:{calls})([A-Za-z_][\w$]*)", assembly, flags=re.MULTILINE))
    assert names <= set(re.findall(r"^([\w$]+)[:@]", assembly, flags=re.MULTILINE))
    assert not re.search(r"@GOT|:got:", assembly)


def assert_products_stay_in_registers(program, target, multiply_add):
    assembly = compiler.listings(program, target)[1]
    assert_self_contained(assembly)
    loops = [it for it in blocks_in(assembly) if it.in_innermost_loop]
    products = [it for it in loops if re.search(r"multiply_(keys|values)(_\d)?$", it.function)]
    names = {it.function for it in products}
    assert len(names) >= 2
    assert {it.function for it in products if re.search(multiply_add, it.text)} == names
    assert [it.function for it in products if it.vector_traffic("Spill")] == []


@pytest.mark.parametrize("name", FOREIGN)
def test_real_targets_multiply_in_their_widest_vectors_and_do_not_spill(name, queries):
    target = FOREIGN[name]
    # Between them, the systems cover K read in place and K widened.
    dtype = "float16" if "-" in name else "float32"
    inputs = random_qkv(queries, 100, head_size=64, dtype=dtype)
    with use_target(target):
        program = program_of(*inputs, mask=random_mask((queries, 100), "bfloat16"))
    assert_products_stay_in_registers(program, target, MULTIPLY_ADD[target.name])


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("znver4-linux", r"vdpbf16ps\s.*%zmm"),
        ("sapphirerapids-windows", r"tdpbf16ps\s.*%tmm"),
        ("neoverse-v1-linux", r"bfmmla\s"),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_every_product_takes_the_bfloat16_instruction_and_does_not_spill(
    name, instruction, training
):
    case = Case("", "", 1, 1, 1, 77, 100, 64, 64, BFLOAT16, training=training)
    assembly = inspect(case.problem(), anyattn.Tiles(), name).code["assembly"]
    assert_self_contained(assembly)
    blocks = [it for it in blocks_in(assembly) if "multiply_" in it.function]
    hot = [it for it in blocks if re.search(instruction, it.text)]
    assert len({it.function.rstrip("_1234") for it in hot}) == (5 if training else 2)
    assert {it.function for it in hot} == {it.function for it in blocks}
    assert [it.function for it in hot if it.in_loop and it.vector_traffic("Spill")] == []


@pytest.mark.parametrize("name", ["apple-m2-macos", "cooperlake-linux"])
def test_a_bfloat16_instruction_that_is_no_faster_is_left_alone(name):
    with use_target(named_target(name)):
        assert (
            "products"
            not in anyattn.explain(*random_qkv(77, 9, head_size=64, dtype="bfloat16")).details
        )


@pytest.mark.parametrize("name", ["plain", "avx512-windows", "neon-macos"])
def test_float64_beside_half_types_and_the_pool_need_no_library(name):
    inputs = random_qkv(1, 100, dtype="float64", kv_dtype="float16")
    options = {"mask": random_mask((1, 100), "float16"), "out_dtype": "float16"}
    with use_target(FOREIGN[name]):
        kernel = program_of(
            *inputs, softcap=2.0, mask_mod=lambda b, h, i, j: i**3 // j > h, **options
        )
    spec = kernel.spec
    helpers = (MaskScan(spec.masks[0][1]), Bounds(spec.adjustment, None, spec.mask_mod))
    for program in (kernel, *helpers, Binding(), PoolProgram()):
        assert_self_contained(compiler.assembly(program, FOREIGN[name]))
