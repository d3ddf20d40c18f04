"""The append kernel's roundings, its threads, and the memory that it stays within."""

import ml_dtypes
import numpy as np
import pytest
from backends.cpu.pages import guarded
from processes import posix_only, run_isolated
from support import normal
from targets import runnable

import anyattn
from anyattn._backends.cpu.append import Append
from anyattn._backends.cpu.slots import Appended, Purpose
from anyattn._call import appending
from anyattn._jit.loader import load

ONE_PAGE = np.zeros((1, 1), np.int32)


def stored_as(dtype, values, scale=None):
    rows = values.reshape(1, -1, 1, 1)
    pages = np.zeros((2, *rows.shape), dtype)
    options = {"layout": "bshd", "k_scale": scale, "v_scale": scale}
    anyattn.append_to_pages(*pages, rows, rows, ONE_PAGE, 0, **options)
    return pages[0].ravel()


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "int8"])
def test_every_tie_goes_to_the_even_code_and_its_neighbours_to_the_nearest(dtype):
    codes = np.arange(128, dtype=np.uint8).view(dtype)
    codes = codes[np.isfinite(codes.astype(np.float64))]
    exact = codes.astype(np.float64)
    ties, lower, upper = (exact[1:] + exact[:-1]) / 2, exact[:-1], exact[1:]
    even = np.where(np.arange(len(ties)) % 2, upper, lower)
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    expected = np.concatenate([exact, even, lower, upper])
    stored = stored_as(dtype, np.concatenate([values, -values]), 1.0)
    np.testing.assert_equal(stored.astype(np.float64), np.concatenate([expected, -expected]))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float16"])
def test_a_value_is_refused_exactly_if_it_would_round_out_of_range(dtype):
    tie = np.float32({"float8_e4m3fn": 464, "float16": 65520}[dtype])
    for value in (np.nextafter(tie, np.float32(0)), tie, np.nextafter(tie, np.float32(np.inf))):
        with np.errstate(all="ignore"):
            fits = np.isfinite(np.array(value).astype(dtype))
        if fits:
            assert stored_as(dtype, np.array([value])) == ml_dtypes.finfo(dtype).max
        else:
            with pytest.raises(anyattn.InputError, match="which ends at"):
                stored_as(dtype, np.array([value]))


def test_denormal_numbers_are_kept():
    values = np.array([1e-39, -1e-45], np.float32)
    assert stored_as("float64", values).tolist() == values.tolist()


@pytest.fixture
def three_threads():
    anyattn.set_num_threads(3)
    yield
    anyattn.set_num_threads(None)


@pytest.mark.usefixtures("three_threads")
def test_threads_check_all_of_a_prompt_before_they_write_any():
    k, v = normal((2, 2, 4, 300, 72))
    pages, table = np.zeros((2, 60, 16, 4, 72), np.int8), np.arange(60)[::-1].reshape(2, 30)
    scales = {"k_scale": np.zeros((60, 16, 4, 1), np.float32), "v_scale": 0.05}
    starts, last, v[1, 3, 299, 71] = np.array([5, 170]), v[1, 3, 299, 71], np.inf
    with pytest.raises(anyattn.InputError, match="v holds a NaN or an infinity"):
        anyattn.append_to_pages(*pages, k, v, table, starts, **scales)
    assert not pages.any()
    v[1, 3, 299, 71] = last
    anyattn.append_to_pages(*pages, k, v, table, starts, **scales)
    k_scale = np.abs(k).max(-1, keepdims=True) / np.float32(127)
    expected = np.zeros((2, 2, 480, 4, 72))
    for b, start in enumerate(starts):
        ratios = np.stack([k[b] / k_scale[b], v[b].astype(np.float64) / 0.05])
        expected[:, b, start : start + 300] = np.rint(ratios).swapaxes(1, 2)
    np.testing.assert_equal(pages[:, table].reshape(expected.shape), expected)


def append_between_guards(target, size, step):
    """k is turned and gets a scale for each token, v has one for each channel, and q is turned."""

    def place(array):
        return guarded(array.repeat(step, -1), side)[..., ::step]

    def grow(frame, _):
        used = frame.words[appending._WORDS["workspace_used"]]
        frame._workspace = guarded(np.full(used, 0xFF, "uint8"), side)
        frame.words[appending._WORDS["workspace"]] = frame._workspace.ctypes.data
        frame.words[appending._WORDS["workspace_size"]] = used

    def load_for_target(program, host, *symbols):
        return load(program, runnable(target) if type(program) is Append else host, *symbols)

    appending.Frame._grow, appending.load = grow, load_for_target
    (q, k, v), pairs = normal((3, 2, 4, 2, size), "float16"), size // 2
    angles, v_scale = normal((8, pairs)), np.linspace(0.03, 0.05, size, dtype=np.float32)
    turns = np.exp(1j * angles[[[0, 1, 2, 3], [4, 5, 6, 7]], None])
    for side in ("before", "after"):  # noqa: B007
        appending.idle_frames.clear()
        k_pages, v_pages = (place(np.zeros((2, 4, 2, size), np.int8)) for _ in "kv")
        call = Appended(
            Purpose.PAGES, k_pages, v_pages, place(k), place(v), place(np.int32([[0, 9], [9, 1]])),
            place(np.int32([0, 4])), "bshd", None, place(np.zeros((2, 4, 2, 1), np.float32)),
            place(v_scale), place(q), place(np.zeros_like(q)), place(np.cos(angles)),
            place(np.sin(angles)), is_interleaved=True, is_ordered=True,
        )  # fmt: skip
        frame, lengths = appending.checked(call, k), place(np.zeros(2, np.int32))
        assert frame.accepts(lengths)
        frame.write(call)
        assert lengths.tolist() == [4, 8]
        np.testing.assert_equal(v_pages, np.rint(v / v_scale))
        for given, result in ((q, call.q_pages), (k, k_pages * call.k_scale)):
            exact = given.astype(np.float64)
            exact[..., : 2 * pairs].view(complex)[...] *= turns
            np.testing.assert_allclose(result, exact, atol=0.02)


def append_on_several_targets():
    for case in (("host", 71, 1), ("host", 7, 2), ("plain", 11, 1)):
        append_between_guards(*case)


@posix_only
def test_nothing_beside_the_arrays_is_touched():
    run_isolated(append_on_several_targets)
