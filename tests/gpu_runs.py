"""Runs tests written for NumPy arrays on the "triton" back end: on a GPU, or else interpreted.

A call is left out, with its reason in the report, only by the rules below.
"""

import os
import re
import zlib
from collections import defaultdict
from functools import partial, wraps

import hypothesis
import numpy as np
import pytest
from optional import require

import anyattn

_HAS_GPU = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd")))
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" or not _HAS_GPU
DEVICE = "cpu" if INTERPRETED else "cuda"

LACKS = "float64|head sizes above 256|misaligned arrays|gradients with q_scale, .*"
"""Any other `UnsupportedError` fails its test."""

# The interpreter takes about 10 ms for a tile. ANYATTN_TEST_ALL=1 gives it every case
# and more tiles.
EVERY_CASE = not INTERPRETED or os.environ.get("ANYATTN_TEST_ALL") == "1"
TILES_OF_A_TEST = 200 if EVERY_CASE else 60

NOT_PROMISED = {
    "test_16_bit_results_are_rounded_to_nearest": "matrix instructions take 16-bit weights",
}
NOT_INTERPRETABLE = {
    "test_huge_scores": "equal keys need not tie in NumPy's matmul, which the interpreter uses",
}

# Only the CPU promises that a hidden NaN within kv_lengths never meets a weight of zero. These
# tests keep their other calls.
HIDING_OPTIONS = ("causal", "window", "mask", "bias", "mask_mod", "score_mod")
TESTS_OF_HIDDEN_NAN = {
    "test_a_hidden_float8_nan",
    "test_a_key_hidden_from_one_head_of_a_group",
    "test_a_key_spoils_only_the_rows_that_see_it",
    "test_a_mask_mod_hides_nan",
    "test_a_nan_in_a_later_token_reaches_only_the_queries_that_see_it",
    "test_a_nan_in_a_query_reaches_only_the_keys_and_values_that_it_sees",
    "test_a_nan_in_one_document_reaches_no_gradient_of_another",
    "test_a_scale_that_is_not_finite_counts_only_where_its_key_is_visible",
    "test_a_score_of_minus_infinity_hides_its_key",
    "test_hidden_keys_and_biases_reach_no_gradient_of_the_bias",
    "test_hidden_keys_and_values_reach_no_gradient",
    "test_hidden_nan_in_every_dtype",
    "test_keys_hidden_from_every_row_do_not_matter",
    "test_mask_and_bias_each_hide_whatever_the_other_holds",
    "test_nan_in_a_later_value_reaches_only_the_last_row",
    "test_random_calls",
    "test_random_calls_with_a_nan",
    "test_score_mod_cannot_revive_a_hidden_key",
}


def is_on_triton(item):
    return hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton"


def deselect(config, items):
    """Under the interpreter, keeps one case of each test, chosen by a hash of its name."""
    cases, reasons = defaultdict(list), NOT_PROMISED | (NOT_INTERPRETABLE if INTERPRETED else {})
    for item in items:
        if is_on_triton(item):
            cases[item.function].append(item)
            if reason := reasons.get(item.originalname):
                lacks_gpu = item.originalname in NOT_INTERPRETABLE
                mark = pytest.mark.skip if lacks_gpu else partial(pytest.mark.xfail, run=False)
                item.add_marker(mark(reason=reason))
    dropped = set()
    for function, found in () if EVERY_CASE else cases.items():
        runnable = [item for item in found if "float64" not in item.name] or found
        kept = runnable[zlib.crc32(function.__name__.encode()) % len(runnable)]
        dropped |= set(found) - {kept}
    if dropped:
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def to_tensor(array):
    """With the same strides, if PyTorch can express them."""
    torch = require("torch")
    if not isinstance(array, np.ndarray):
        return array.to(DEVICE) if isinstance(array, torch.Tensor) else array
    size = array.itemsize
    if not array.size or any(stride < 0 or stride % size for stride in array.strides):
        if INTERPRETED:
            return array
        array = array.copy()
    strides = [stride // size for stride in array.strides]
    span = array.size and 1 + sum((n - 1) * s for n, s in zip(array.shape, strides, strict=True))
    run = np.lib.stride_tricks.as_strided(array.view(f"u{size}"), (span,), (size,))
    data = torch.from_numpy(run.copy().view(f"i{size}")).to(DEVICE)
    return data.view(getattr(torch, array.dtype.name)).as_strided(array.shape, strides)


def to_numpy(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor
    bits = tensor.view(getattr(require("torch"), f"int{8 * tensor.element_size()}"))
    return bits.cpu().numpy().view(str(tensor.dtype).removeprefix("torch."))


def leave_out(reason, outcome=pytest.xfail):
    """What the back end cannot do is an expected failure. Only the lack of a GPU skips."""
    if hypothesis.currently_in_test_context():
        hypothesis.reject()
    outcome(reason)


def _may_hide_nan(arguments, options):
    if all(options.get(name) is None or options[name] is False for name in HIDING_OPTIONS):
        return False
    call = dict(zip("qkv", arguments, strict=False)) | options
    if not isinstance(call["q"], np.ndarray):  # Gradients also multiply q and k by the weights.
        return not all(call[name].isfinite().all() for name in "qkv")
    values = (call.get(name) for name in ("v", "v_pages", "v_scale"))
    return not all(np.isfinite(np.asarray(x, np.float64)).all() for x in values if x is not None)


def on_device(function, tests_hidden_nan=False):
    @wraps(function)
    def call(*arguments, **options):
        if options.get("backend") != "triton":
            return function(*arguments, **options)
        if tests_hidden_nan and _may_hide_nan(arguments, options):
            leave_out("on a GPU, a hidden NaN within kv_lengths may spread")
        moved = {name: to_tensor(value) for name, value in options.items()}
        try:
            result = function(*map(to_tensor, arguments), **moved)
        except anyattn.UnsupportedError as error:
            if lacking := re.search(f"does not support ({LACKS});", str(error)):
                leave_out(f'the "triton" back end lacks {lacking[1]}')
            raise
        if isinstance(result, anyattn.Explanation):
            return result
        q = arguments[0] if arguments else options["q"]
        back = to_numpy if isinstance(q, np.ndarray) else lambda tensor: tensor.cpu()
        out, *others = map(back, result if isinstance(result, tuple) else (result,))
        if options.get("out") is not None:
            options["out"][...] = out
            out = options["out"]
        return (out, *others) if others else out

    return call


def route_calls(monkeypatch, test_name):
    require("torch")
    require("triton")
    from anyattn.backends.triton.execution import TritonPlan

    for name in ("attention", "varlen_attention", "paged_attention", "explain"):
        moving = on_device(getattr(anyattn, name), test_name in TESTS_OF_HIDDEN_NAN)
        monkeypatch.setattr(anyattn, name, moving)
    speed_up_interpreter(monkeypatch)
    if INTERPRETED:
        monkeypatch.setattr(TritonPlan, "_start", _within_budget(TritonPlan._start))


def _within_budget(start):
    spent = 0

    def start_if_affordable(plan, launches):
        nonlocal spent
        _, spec, grid = plan.choice
        tiles = grid.lanes * grid.blocks * (2 + plan.problem.keys // spec.block_kv)
        if tiles > TILES_OF_A_TEST:
            leave_out(f"a call of over {TILES_OF_A_TEST} tiles needs a GPU", pytest.skip)
        spent += tiles
        if spent > TILES_OF_A_TEST:
            pytest.skip(
                f"passed as far as the first {TILES_OF_A_TEST} tiles, and the rest needs a GPU"
            )
        start(plan, launches)

    return start_if_affordable


def speed_up_interpreter(monkeypatch):
    """It patches its language anew on each call of a function, which takes half of its time."""
    if not INTERPRETED:
        return
    from triton.runtime import interpreter

    from anyattn.backends.triton import execution

    patch, start, patched = interpreter._patch_lang, execution.start, {}

    def patch_once(function):
        is_tritons_own = function.__module__.startswith("triton")
        if is_tritons_own not in patched:
            patched[is_tritons_own] = patch(function)
        return patched[is_tritons_own]

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(execution, "start", lambda *launch: patched.clear() or start(*launch))
