"""Real compiles for GPUs that need not be here."""

import re
from collections import Counter
from functools import cache

import pytest
from optional import require

import anyattn
from anyattn._backends.triton.devices import TARGETS

require("torch")
require("triton")

MATRIX_INSTRUCTIONS = {
    "sm_75": "no matrix instructions",  # Triton uses none before Ampere.
    "sm_80": "mma.sync",
    "sm_86": "mma.sync",
    "sm_89": "mma.sync",
    "sm_90": "wgmma.mma_async",
    "sm_100": "tcgen05.mma",
    "sm_120": "mma.sync",
    "gfx942": "v_mfma",
    "gfx1100": "v_wmma",
}


def matrix_loops(assembly):
    """The instructions, by name, of each innermost loop in SASS that multiplies matrices."""
    places, code, loops = {}, [], []
    for label, name, rest in re.findall(
        r"^(\.L_x_\d+):|\*/\s+(?:@\S+ )?\s*([A-Z]\w+)(.*);", assembly, re.M
    ):
        if label:
            places[label] = len(code)
            continue
        code.append(name)
        target = re.search(r"\.L_x_\d+", rest)
        start = places.get(target[0]) if name == "BRA" and target else None
        body = [] if start is None else code[start:]
        is_outer = loops and body and start <= loops[-1][0]
        if {"HMMA", "HGMMA"} & {*body} and "EXIT" not in body and not is_outer:
            loops.append((start, Counter(body)))
    return [counts for _, counts in loops]


@cache
def prefill_for(target):
    options = {"heads": 32, "kv_heads": 8, "causal": True, "backend": "triton", "target": target}
    return anyattn.workbench.inspect("64x4096x128x128x4096xf16", **options)


@pytest.mark.parametrize("target", MATRIX_INSTRUCTIONS)
def test_prefill_uses_matrix_instructions_and_fits_as_planned(target):
    kernel = prefill_for(target)
    assert MATRIX_INSTRUCTIONS[target] in kernel.plan["instructions"]
    assert 0 < kernel.shared_bytes <= TARGETS[target].shared_bytes
    stages, _, planned, _ = kernel.plan["stages"].split()
    assert stages == planned
    if target in ("gfx942", "sm_75", "sm_100"):
        assert kernel.spills == 0
    elif target == "gfx1100":
        assert kernel.spills < 32
    else:  # The careful pass, which is the last loop, may spill.
        *first_pass, _ = matrix_loops(kernel.code["assembly"])
        assert len(first_pass) == 2
        assert not any(loop["LDL"] or loop["STL"] for loop in first_pass)
    assert 32 < kernel.registers <= 512


def test_narrow_heads_spill_nothing_on_rdna():
    options = {"causal": True, "backend": "triton", "target": "gfx1100"}
    assert anyattn.workbench.inspect("64x4096x64x64x4096xf16", **options).spills == 0


def test_a_decode_kernel_over_scaled_pages_with_a_mask():
    options = {"mask": "bool", "qkv_scales": True, "page_size": 16, "kv_heads": 1}
    kernel = anyattn.workbench.inspect("4x1x16x16x64xi8", backend="triton", **options)
    assert "!tt.ptr<i64>" in kernel.code["ttgir"], "it takes no block table"


def test_a_boolean_mask_with_many_rows_is_packed_first():
    tiles = anyattn.Tiles(16, 32)
    kernel = anyattn.workbench.inspect(
        "1x65x16x16x65xf16", backend="triton", mask="bool", tiles=tiles
    )
    assert kernel.plan["tiles"] == "block_q 16, block_kv 32"
    assert "with pack_mask" in kernel.plan


def test_a_kernel_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setitem(TARGETS, "sm_80", TARGETS["sm_80"]._replace(shared_bytes=16))
    with pytest.raises(anyattn.UnsupportedError, match="no kernel for this call that fits sm_80"):
        anyattn.workbench.inspect("1x128x16x16x16xf16", backend="triton", target="sm_80")


def test_hopper_waits_only_after_whole_products():
    """Some code, even in another loop, makes ptxas wait after each of a product's instructions."""
    for loop in matrix_loops(prefill_for("sm_90").code["assembly"])[:2]:
        assert loop["WARPGROUP"] <= 4 < loop["HGMMA"]


def test_hopper_loads_through_tensor_descriptors():
    kernel = prefill_for("sm_90")
    assert "cp.async.bulk.tensor" in kernel.code["ptx"]
    assert "HGMMA" in kernel.code["assembly"]


@pytest.mark.parametrize(
    ("dtype", "target", "error", "message"),
    [
        ("f16", "sm_52", anyattn.InputError, "one of .*sm_80, .*gfx942.*; got 'sm_52'"),
        ("f64", None, anyattn.UnsupportedError, "does not support float64"),
    ],
)
def test_what_cannot_be_inspected(dtype, target, error, message):
    with pytest.raises(error, match=message):
        anyattn.workbench.inspect(f"1x64x64x64x64x{dtype}", backend="triton", target=target)
