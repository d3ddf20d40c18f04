import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anyattn
from anyattn import attention


def test_built_in_problem_is_timed_explained_and_checked(command):
    finished = command("run", "--check", "--causal")
    assert finished.status == 0
    assert "(1, 1, 4096, 64) float32" in finished.row("result")
    assert finished.row("time").endswith("GFLOP/s")
    assert "compiling" in finished.row("first call")
    assert finished.row("tiles").startswith("block_q")
    assert "ok (bound 3.0e-06)" in finished.row("error")


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--causal", {"causal": True}),
        ("--causal --q-offset -2", {"causal": True, "q_offset": -2}),
        ("--window 1 2", {"window": (1, 2)}),
        ("--window none 1", {"window": (None, 1)}),
        ("--scale -0.5", {"scale": -0.5}),
        ("--scale 0", {"scale": 0.0}),
        ("--backend reference", {"backend": "reference"}),
    ],
)
def test_flags_reach_the_call(result_of, qkv, flags, options):
    np.savez("in.npz", **qkv)
    assert_array_equal(result_of("in.npz", *flags.split()), attention(**qkv, **options))


def test_layout(result_of, qkv):
    swapped = {name: array.swapaxes(1, 2).copy() for name, array in qkv.items()}
    np.savez("in.npz", **swapped)
    assert_array_equal(result_of("in.npz", "--layout", "bshd"), attention(**swapped, layout="bshd"))


def test_scales_in_the_file_are_used(result_of, refusal, qkv):
    scales = {"k_scale": 0.25, "v_scale": np.float32([2, 3]).reshape(2, 1, 1)}
    np.savez("in.npz", **qkv, **{f"layer.{name}": it for name, it in scales.items()})
    expected = attention(**qkv, **scales, backend="reference")
    assert_array_equal(result_of("in.npz", "--backend", "reference"), expected)
    np.savez("in.npz", **qkv, k_scale=1, K_scale=2)
    assert "could be k_scale" in refusal("run", "in.npz")


def test_threads(command, qkv):
    np.savez("in.npz", **qkv)
    assert command("run", "in.npz", "--threads", "3").status == 0
    assert anyattn.get_num_threads() == 3


def test_check_fails_a_result_beyond_the_bound(command, qkv, monkeypatch):
    def slightly_off(*arrays, **options):
        result = attention(*arrays, **options)
        return result if options["backend"] == "reference" else result * np.float32(1.00001)

    np.savez("in.npz", **qkv)
    monkeypatch.setattr(anyattn, "attention", slightly_off)
    finished = command("run", "in.npz", "--check")
    assert finished.status == 1
    assert "FAILED" in finished.row("error")


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_check_passes_other_types(command, qkv, dtype):
    np.savez("in.npz", **{name: array.astype(dtype) for name, array in qkv.items()})
    assert command("run", "in.npz", "--check").status == 0


def test_check_accepts_a_nan_that_belongs_there(command, qkv):
    qkv["q"][0, 0, 0, 0] = np.nan
    np.savez("in.npz", **qkv)
    finished = command("run", "in.npz", "--check")
    assert (finished.status, finished.err) == (0, "")


def test_no_keys_give_zeros(result_of, qkv):
    np.savez("in.npz", q=qkv["q"], k=qkv["k"][:, :, :0], v=qkv["v"][:, :, :0])
    assert_array_equal(result_of("in.npz", "--check"), np.zeros_like(qkv["q"]))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--window 3", "--window"),
        ("--window -1 0", "0 or more"),
        ("--scale nan", "finite"),
        ("--threads 0", "--threads"),
        ("--threads 99999", "threads"),
        ("--q-offset 1.5", "--q-offset"),
        (f"--q-offset {2**70}", "--q-offset"),
        ("--layout hsd", "bshd"),
        ("--backend gpu", '"cpu" or "reference"'),
        ("--caus", "--caus"),
        ("--ignore out", "needs a file"),
    ],
)
def test_bad_flags(refusal, flags, cause):
    assert cause in refusal("run", *flags.split())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"k": np.zeros((2, 2, 7, 9), np.float32)}, "same head size"),
        ({"q": np.float32(1)}, "got shape ()"),
        ({"q": np.zeros((2, 4, 5, 8), np.int64)}, "int64"),
        ({"v": np.zeros((2, 2, 7, 8), np.complex64)}, "real numbers"),
        ({"mask": np.ones((3, 3), bool)}, "broadcast"),
    ],
)
def test_ill_formed_arrays(refusal, qkv, change, cause):
    np.savez("in.npz", **{**qkv, **change})
    line = refusal("run", "in.npz")
    assert "in.npz" in line and cause in line
