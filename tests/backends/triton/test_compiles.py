"""Real compiles for GPUs that need not be here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from optional import require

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
OTHERS = ["sm_80-float16-128-decode", "sm_80-float16-16-options"]


@pytest.fixture(scope="module")
def reports():
    require("torch")
    require("triton")
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), *PREFILL, *OTHERS]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    return json.loads(output)


@pytest.mark.parametrize("case", PREFILL + OTHERS)
def test_kernels_use_matrix_instructions_and_fit_as_planned(reports, case):
    kernels = reports[case][:1] if case.endswith("decode") else reports[case]
    for kernel in kernels:
        assert MATRIX_INSTRUCTIONS[case.split("-")[0]] in kernel["instructions"]
        assert kernel["shared"] <= kernel["shared_limit"]
        assert kernel["stages_lost"] == 0


@pytest.mark.parametrize("case", PREFILL)
def test_16_bit_forward_does_not_spill(reports, case):
    assert reports[case][0]["spilled"] == 0


def test_hopper_loads_through_tensor_descriptors(reports):
    assert "cp.async.bulk.tensor" in reports["sm_90-float16-128-prefill"][0]["instructions"]
