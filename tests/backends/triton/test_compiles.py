"""Real compiles for GPUs that need not be here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from optional import require

import anyattn
from anyattn._backends.triton.devices import TARGETS

MATRIX_INSTRUCTIONS = {
    "sm_80": "mma.sync",
    "sm_90": "wgmma.mma_async",
    "sm_100": "tcgen05.mma",
    "gfx942": "v_mfma",
}
PREFILL = [
    f"{target}-{form}-prefill"
    for target in MATRIX_INSTRUCTIONS
    for form in ("bfloat16-64", "float16-128")
]
OTHERS = [
    "sm_80-float16-128-decode",
    "sm_80-float16-16-listed",
    "sm_80-float16-16-options",
    "sm_80-float16-16-options+training",
]


@pytest.fixture(scope="module")
def reports():
    require("torch")
    require("triton")
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), *PREFILL, *OTHERS]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    return json.loads(output)


@pytest.mark.parametrize("case", PREFILL + OTHERS)
def test_kernels_use_matrix_instructions_and_fit_as_planned(reports, case):
    target = case.split("-")[0]
    others = ("block_mask", "fill", "join")
    kernels = [it for it in reports[case] if not it["kernel"].startswith(others)]
    assert kernels
    for kernel in kernels:
        assert MATRIX_INSTRUCTIONS[target] in kernel["plan"]["instructions"]
        assert 0 < kernel["shared_bytes"] <= TARGETS[target].shared_bytes
        stages, _, planned, _ = kernel["plan"]["stages"].split()
        assert stages == planned


@pytest.mark.parametrize("case", PREFILL)
def test_16_bit_forward_does_not_spill(reports, case):
    (kernel,) = reports[case]
    assert (kernel["kernel"], kernel["spills"]) == ("attend", 0)
    assert 32 < kernel["registers"] <= 512


def test_functions_divide_with_correct_rounding(reports):
    *_, kernel = reports["sm_80-float16-16-options"][:2]
    assert "div.rn.f32" in kernel["code"]["ptx"]


def test_hopper_loads_through_tensor_descriptors(reports):
    (kernel,) = reports["sm_90-float16-128-prefill"]
    assert "cp.async.bulk.tensor" in kernel["code"]["ptx"]
    assert "HGMMA" in kernel["code"]["assembly"]


@pytest.mark.parametrize(
    ("dtype", "target", "interpret", "error", "message"),
    [
        ("f16", "sm_75", "0", anyattn.InputError, "one of sm_80, .*gfx942; got 'sm_75'"),
        ("f16", None, "1", anyattn.UnsupportedError, "TRITON_INTERPRET=1; unset it"),
        ("f64", None, "0", anyattn.UnsupportedError, "does not support float64"),
    ],
)
def test_what_cannot_be_inspected(monkeypatch, dtype, target, interpret, error, message):
    require("triton")
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(error, match=message):
        anyattn.workbench.inspect(f"1x64x64x64x64x{dtype}", backend="triton", target=target)
