"""Real NEON kernels against the oracle, on any other processor."""

import numpy as np
import pytest
from backends.cpu.emulator import Emulator
from numpy_gradients import assert_gradients
from support import assert_matches_reference, random_mask, random_qkv
from targets import FOREIGN, use_target

import anyattn
from anyattn._jit.named_targets import named_target
from anyattn._jit.target import host_target

pytestmark = pytest.mark.skipif(host_target().name == "neon", reason="every test runs NEON here")


@pytest.fixture(autouse=True)
def emulated(tmp_path, monkeypatch):
    Emulator(tmp_path).take_over(monkeypatch)
    anyattn.set_num_threads(1)
    with use_target(FOREIGN["neon"]):
        yield


@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [("float32", None), ("float16", "bool"), ("bfloat16", "float16"), ("float64", None)],
)
def test_neon_kernels_give_the_right_answer(dtype, mask_dtype, queries):
    shape = {"batch": 2, "heads": 2, "kv_heads": 1, "head_size": 18, "value_size": 11}
    q, k, v = random_qkv(queries, 601, dtype=dtype, **shape)
    mask = mask_dtype and random_mask((queries, 601), mask_dtype)
    assert_matches_reference(q, k, v, mask=mask, return_lse=True)
    k[1, :, 3:], v[:, :, 529] = np.nan, np.inf
    assert_matches_reference(q, k, v, mask=mask, causal=True, kv_lengths=[530, 3], return_lse=True)


def test_bfmmla_gives_the_right_answer_and_gradients():
    inputs = random_qkv(45, 167, heads=2, kv_heads=1, head_size=33, value_size=19, dtype="bfloat16")
    with use_target(named_target("neoverse-n2-linux")):
        assert anyattn.explain(*inputs).details["products"] == "BFMMLA"
        assert_matches_reference(*inputs, window=(130, 0), return_lse=True)
        assert_gradients(*inputs, window=(130, 0))
