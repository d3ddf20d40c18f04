"""The jvp kernel's memory, threads and other targets. `tests/training` checks its results."""

import numpy as np
import pytest
from backends.cpu.pages import guard_what_anyattn_allocates, guarded
from backends.cpu.products import PRODUCTS
from processes import linux_only, run_isolated
from support import exact_attention, normal, random_qkv, relative_error
from targets import runnable, use_target

import anyattn
from anyattn._call import training
from anyattn._call.tangents import jvp
from anyattn._problem.options import Arguments

SIZES = {"batch": 2, "heads": 4, "kv_heads": 2, "head_size": 5, "value_size": 19}


def with_tangents(queries, keys, dtype="float32"):
    arrays = random_qkv(queries, keys, dtype=dtype, **SIZES)
    return arrays, {name: normal(x.shape, dtype, 7) for name, x in zip("qkv", arrays, strict=True)}


def assert_right(arrays, tangents, tolerance=3e-6):
    found = jvp(Arguments(*arrays, causal=True), tangents)
    pairs = [
        [it.astype(np.float64) for it in pair]
        for pair in zip(arrays, tangents.values(), strict=True)
    ]
    up, down = (
        exact_attention(*(x + by * t for x, t in pairs), causal=True) for by in (1e-6, -1e-6)
    )
    for tangent, high, low in zip(found[3:], up, down, strict=True):
        assert relative_error(tangent.astype(np.float64), (high - low) / 2e-6) < tolerance
    return found


def run_beside_guards():
    for side in ("before", "after"):
        guard_what_anyattn_allocates(side)
        for sizes in ((1, 1), (17, 129), (33, 40)):
            arrays, tangents = with_tangents(*sizes)
            tangents = {name: guarded(x, side) for name, x in tangents.items()}
            assert_right([guarded(x, side) for x in arrays], tangents)


@linux_only
def test_it_stays_inside_its_arrays():
    run_isolated(run_beside_guards)


def test_another_targets_tiles():
    with use_target(runnable("neon")):
        assert_right(*with_tangents(50, 140))


def test_the_bits_are_the_forward_kernels_at_any_thread_count():
    arrays, tangents = with_tangents(200, 300)
    call = Arguments(*arrays, causal=True, return_lse=True)
    try:
        found = [anyattn.set_num_threads(count) or jvp(call, tangents) for count in (1, 3)]
    finally:
        anyattn.set_num_threads(None)
    np.testing.assert_equal(*found)
    np.testing.assert_equal(found[0][:3], training.forward(call))


def test_no_stats_are_kept_for_a_backward_kernel_with_other_products():
    with PRODUCTS["bfloat16 pairs"]():
        assert assert_right(*with_tangents(20, 30, "bfloat16"), tolerance=4e-3)[2] is None


def test_a_tangent_of_another_shape_is_refused():
    arrays, tangents = with_tangents(3, 4)
    with pytest.raises(anyattn.InputError, match="the tangent of k must be floating and shaped"):
        jvp(Arguments(*arrays), {"k": tangents["v"]})
