import copy

import numpy as np
import pytest
from optional import require
from support import assert_accurate, exact_attention, normal

import anyattn
from anyattn import InputError
from anyattn._api import paging
from anyattn._api.paging import append_to_pages
from anyattn._api.quantising import quantise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SLOTS = (6, 4, 2)
UNTOUCHED = 7


def arguments(dtype="float32", **changes):
    """Three new tokens for each of two sequences, the first of which crosses into a new page."""
    return {
        "k_pages": np.full((*SLOTS, 8), UNTOUCHED, dtype),
        "v_pages": np.full((*SLOTS, 5), UNTOUCHED, dtype),
        "k": normal((2, 2, 3, 8)),
        "v": normal((2, 2, 3, 5), seed=1),
        "block_table": np.array([[4, 1, -1], [2, 99, 99]]),
        "kv_lengths": np.array([3, 0], np.int32),
        **changes,
    }


def per_token_scales(heads=2):
    shape = (*SLOTS[:2], heads, 1)
    return {name: np.full(shape, UNTOUCHED, np.float32) for name in ("k_scale", "v_scale")}


def written(pages):
    """The slots that `arguments` appends to, as `(B, Hkv, S, D)`; the others must be untouched."""
    slots = np.array([[4, 1, 1], [2, 2, 2]]), np.array([[3, 0, 1], [0, 1, 2]])
    others = np.ones(SLOTS[:2], bool)
    others[slots] = False
    assert (pages[others] == UNTOUCHED).all()
    return pages[slots].swapaxes(1, 2)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_tokens_follow_each_sequences_last(layout, dtype):
    given = arguments(dtype)
    swapped = {name: given[name].swapaxes(1, 2) for name in "kv" if layout == "bshd"}
    lengths = append_to_pages(**{**given, **swapped}, layout=layout)
    assert (lengths.tolist(), lengths.dtype) == ([6, 3], np.int32)
    assert given["kv_lengths"].tolist() == [3, 0]
    for name in "kv":
        assert (written(given[f"{name}_pages"]) == given[name].astype(dtype)).all()


@pytest.mark.parametrize("dtype", ["int8", "float8_e5m2"])
def test_a_scale_for_each_slot_is_filled_in(dtype):
    given = arguments(dtype, **per_token_scales())
    given["k"][0, 0, 0], given["v"][1, 1, 1, 1] = 0, np.nan
    append_to_pages(**given)
    for name in "kv":
        stored, scale = quantise(given[name], dtype)
        assert (written(given[f"{name}_pages"]) == stored).all()
        np.testing.assert_equal(written(given[f"{name}_scale"]), scale)


def test_heads_may_share_a_slots_scale():
    given = arguments("int8", **per_token_scales(heads=1))
    append_to_pages(**given)
    scale = written(given["k_scale"])
    np.testing.assert_allclose(scale, np.abs(given["k"]).max((1, 3), keepdims=True) / 127, 1e-6)
    assert (np.abs(written(given["k_pages"]) * scale - given["k"]) <= 0.5001 * scale).all()


@pytest.mark.parametrize(
    "scale",
    [
        0.01,
        np.array(0.01),
        np.array([[0.01], [-0.5]], np.float32),
        np.linspace(0.005, 0.05, 6).reshape(6, 1, 1, 1),
        np.broadcast_to(np.float32(0.01), (*SLOTS, 1)),
        np.linspace(0.005, 0.05, 16, dtype=np.float32).reshape(2, 8),
    ],
    ids=["number", "no-axes", "head", "page", "broadcast", "channel"],
)
def test_coarser_scales_are_only_read_and_values_saturate(scale):
    given = arguments("int8", k_scale=scale, v_scale=1)
    before = np.array(scale)
    append_to_pages(**given)
    np.testing.assert_equal(scale, before)
    ratios = given["k"] / np.broadcast_to(scale, (*SLOTS, 8))[[[4, 1, 1], [2] * 3], 0].swapaxes(
        1, 2
    )
    assert np.abs(ratios).max() > 128
    np.testing.assert_equal(written(given["k_pages"]), np.clip(np.rint(ratios), -127, 127))


@pytest.mark.parametrize(("dtype", "largest"), [("float8_e4m3fn", 448), ("float16", 65504)])
def test_floats_saturate_under_a_given_scale(dtype, largest):
    given = arguments(dtype, k=np.full((2, 2, 3, 8), -1e30), k_scale=0.5)
    append_to_pages(**given)
    assert (written(given["k_pages"]) == -largest).all()


@pytest.mark.parametrize(
    ("dtype", "largest", "scales"),
    [
        ("float8_e4m3fn", 448, {}),
        ("float8_e4m3fnuz", 240, {}),
        ("float8_e5m2", 57344, {}),
        ("float16", 65504, {}),
        ("float16", 65504, per_token_scales()),
        ("bfloat16", 255 * 2.0**120, {}),
        ("float32", float(np.finfo("float32").max), {}),
    ],
)
def test_unscaled_pages_refuse_what_they_cannot_hold(dtype, largest, scales):
    given = arguments(dtype, v=np.zeros((2, 2, 3, 5)), **scales)
    given["v"][1, 1, 2, 4] = -1.2 * largest
    with pytest.raises(InputError, match=f"v_pages is {dtype}, which ends at"):
        append_to_pages(**given)
    assert all((given[name] == UNTOUCHED).all() for name in ("k_pages", "v_pages", *scales))
    given["v"][1, 1, 2, 4] = -largest * (1 + 1e-9)
    append_to_pages(**given)
    assert float(written(given["v_pages"])[1, 1, 2, 4]) == -largest


@pytest.mark.parametrize("scale", [None, 2.0])
def test_floating_pages_keep_infinities_and_nans(scale):
    given = arguments("float16", k_scale=scale)
    given["k"][0, 0, 0, :3] = np.inf, -np.inf, np.nan
    append_to_pages(**given)
    np.testing.assert_equal(written(given["k_pages"])[0, 0, 0, :3], [np.inf, -np.inf, np.nan])


def test_exactly_the_calls_that_would_overwrite_another_sequence_are_refused():
    random, refused = np.random.default_rng(0), 0
    for _ in range(400):
        table = random.integers(0, 12, (3, 3)).astype(random.choice(["int32", "int64", "uint64"]))
        lengths, counts = random.integers(0, 7, 3), random.integers(0, 4, 3)
        live, new = (
            [(b, table[b, j // 3], j % 3) for b in range(3) for j in range(start[b], stop[b])]
            for start, stop in (([0] * 3, lengths), (lengths, lengths + counts))
        )
        clashes = any(a[0] != b[0] and a[1:] == b[1:] for a in new for b in live + new)
        repeats = len({it[1:] for it in new}) < len(new)
        pages, rows = np.zeros((2, 12, 3, 1, 1)), np.ones((len(new), 1, 1))
        try:
            append_to_pages(*pages, rows, rows, table, lengths, cu_seqlens=[0, *counts.cumsum()])
        except InputError:
            refused += 1
            assert (clashes or repeats) and not pages.any()
        else:
            assert not clashes and pages.sum() == 2 * len(new)
    assert 100 < refused < 300


def test_sequences_may_share_a_prefix_and_unused_entries_hold_anything():
    given = arguments(block_table=[[0, 4, 1, 2], [0, 2, 4, -1]], kv_lengths=[7, 4])
    append_to_pages(**given)
    np.testing.assert_equal(written(given["k_pages"]), given["k"])


def test_floating_pages_hold_values_over_their_scale():
    given = arguments(k_scale=4, v_scale=per_token_scales()["v_scale"])
    append_to_pages(**given)
    np.testing.assert_equal(written(given["k_pages"]) * 4, given["k"])
    np.testing.assert_equal(written(given["v_pages"]) * written(given["v_scale"]), given["v"])


def test_k_and_v_may_be_slices_of_one_cache_in_any_order_of_axes():
    cache = np.full((6, 2, 2, 4, 8), UNTOUCHED, np.float32).swapaxes(2, 3)
    given = arguments(k_pages=cache[:, 0], v_pages=cache[:, 1, ..., :5])
    append_to_pages(**given)
    np.testing.assert_equal(written(cache[:, 1, ..., :5]), given["v"])


def test_new_tokens_may_be_views_of_the_slots_that_they_move_along():
    pages = normal((2, 1, 9, 2, 8))
    expected = pages.copy()
    for _ in range(2):
        expected[:, :, 1:] = expected[::-1, :, :8].copy()
        append_to_pages(*pages, *pages[::-1, :, :8], np.zeros((1, 1), int), 1, layout="bshd")
        np.testing.assert_equal(pages, expected)


def test_a_warm_call_is_not_checked_in_python(monkeypatch):
    cache = np.full((6, 2, 4, 2, 8), UNTOUCHED, np.float32)
    given = arguments(k_pages=cache[:, 0], v_pages=cache[:, 1, ..., :5])
    append_to_pages(**given)
    monkeypatch.delattr(paging, "_check_and_append")
    given["v"] = -given["v"]
    lengths = append_to_pages(**given)
    assert (lengths.tolist(), lengths.dtype) == ([6, 3], np.int32)
    np.testing.assert_equal(written(given["v_pages"]), given["v"])


def test_no_new_tokens():
    given = arguments(k=np.ones((2, 2, 0, 8)), v=np.ones((2, 2, 0, 5)), kv_lengths=[12, 0])
    assert append_to_pages(**given).tolist() == [12, 0]
    assert (given["k_pages"] == UNTOUCHED).all()


@pytest.mark.parametrize(("page_size", "dtype"), [(1, "float32"), (5, "int8"), (16, "float32")])
def test_paged_attention_reads_back_several_uneven_appends(page_size, dtype):
    steps = np.array([[9, 0, 2], [1, 0, 11], [1, 4, 0]])
    k, v = normal((2, 3, 16, 2, 8))
    table = np.random.default_rng(0).permutation(48).reshape(3, 16)
    pages = np.zeros((2, 48, page_size, 2, 8), dtype)
    scales = np.full((2, 48, page_size, 2, 1), np.nan, np.float32)
    options = {"k_scale": scales[0], "v_scale": scales[1]}
    lengths = 0
    for counts, ends in zip(steps, steps.cumsum(0), strict=True):
        new = (np.arange(16) >= (ends - counts)[:, None]) & (np.arange(16) < ends[:, None])
        offsets = [0, *counts.cumsum()]
        lengths = append_to_pages(
            *pages, k[new], v[new], table, lengths, cu_seqlens=offsets, **options
        )
    q = normal((3, 1, 4, 8), seed=1)
    out = anyattn.paged_attention(q, *pages, table, lengths, layout="bshd", **options)
    if dtype == "int8":
        k, v = (np.multiply(*quantise(x, dtype)) for x in (k, v))
    assert_accurate(out, exact_attention(q, k, v, layout="bshd", kv_lengths=[11, 4, 13])[0])


def test_torch():
    torch = require("torch")
    given = arguments("int8", **per_token_scales())
    tensors = {name: torch.tensor(array) for name, array in given.items()}
    append_to_pages(**given)
    append_to_pages(**copy.deepcopy(tensors))
    versions = {name: tensor._version for name, tensor in tensors.items()}
    lengths = append_to_pages(**tensors)
    assert (lengths.tolist(), lengths.dtype) == ([6, 3], torch.int32)
    np.testing.assert_equal({name: tensor.numpy() for name, tensor in tensors.items()}, given)
    changed = {name for name, tensor in tensors.items() if tensor._version > versions[name]}
    assert changed == {"k_pages", "v_pages", "k_scale", "v_scale"}


def read_only(array):
    array.flags.writeable = False
    return array


PACKED = {"k": normal((5, 2, 8)), "v": normal((5, 2, 5))}
SHARED_SCALE = per_token_scales()["k_scale"]
SHARED_PAGES = np.zeros((*SLOTS, 8), np.int8)
WITH_NAN = np.where(np.arange(5) == 4, np.nan, normal((2, 2, 3, 5)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"block_table": [[4, 6], [2, 0]]}, r"block_table\[0, 1\] .* from 0 to 5, got 6"),
        ({"block_table": [[4, 1], [-1, 0]]}, r"block_table\[1, 0\] .* got -1"),
        ({"block_table": [[4], [2]]}, "sequence 0 would have 6 tokens"),
        ({"block_table": [[4, 1], [1, 0]]}, "two new tokens to slot 0 of page 1"),
        ({"block_table": [[4, 1], [4, 0]]}, "sequence 1 to slot 0 of page 4, .* of sequence 0"),
        ({"block_table": [4, 1]}, r"\(B, max_pages\)"),
        ({"block_table": np.ones((2, 2))}, "block_table must hold integers"),
        ({"block_table": [[4, 1]]}, "batch size of 1"),
        ({"kv_lengths": [3, -1]}, "kv_lengths must lie"),
        ({"kv_lengths": [3, 0, 0]}, "one for each batch entry"),
        (
            {"kv_lengths": np.int8([126, 0]), "block_table": np.arange(80).reshape(40, 2).T % 6},
            "cannot hold 129",
        ),
        ({"layout": "sbhd"}, "layout must be"),
        ({"layout": "bshd"}, "heads and head size of k_pages"),
        ({"v": normal((2, 2, 3, 6))}, "heads and head size of v_pages"),
        ({"v": normal((2, 2, 2, 5))}, "only in head size"),
        ({"v": np.ones((2, 2, 3, 5), np.int8)}, "v must be float64"),
        ({"cu_seqlens": [0, 3, 6]}, r"\(tokens, Hkv, D\)"),
        ({**PACKED, "cu_seqlens": [0, 5]}, r"shape \(3,\)"),
        ({**PACKED, "cu_seqlens": np.uint32([0, 6, 5])}, "never decrease"),
        ({**PACKED, "cu_seqlens": [1, 2, 5]}, "start with 0"),
        ({**PACKED, "cu_seqlens": [0, 2, 4]}, "5 tokens"),
        ({"v_pages": np.zeros((6, 3, 2, 5))}, "must agree"),
        ({"v_pages": np.zeros((6, 4, 10))}, r"\(pages, page_size, Hkv, D\)"),
        ({"v_pages": np.zeros((*SLOTS, 5), np.uint8)}, "got dtype uint8"),
        ({"v_pages": read_only(np.zeros((*SLOTS, 5)))}, "v_pages is read-only"),
        (
            {"v_pages": np.ndarray((*SLOTS, 5), "int8", bytearray(5), strides=(0, 0, 0, 1))},
            "broadcast view",
        ),
        ({"k_pages": SHARED_PAGES, "v_pages": SHARED_PAGES[..., :5]}, "k_pages overlaps v_pages"),
        ({"k_scale": SHARED_SCALE, "v_scale": SHARED_SCALE}, "k_scale overlaps v_scale"),
        ({"v_scale": None}, "v_scale is needed"),
        ({"v_scale": 0}, "not zero"),
        ({"v_scale": np.array([[1], [np.nan]])}, "must be finite"),
        ({"v_scale": np.ones(2)}, "must broadcast"),
        ({"v_scale": np.ones((*SLOTS, 5))}, "for each channel"),
        ({"v_scale": np.array([1, 1, 1, 1, 0.0])}, "not zero"),
        ({"v_pages": None, "v": None}, "v_pages must be a NumPy array"),
        ({"block_table": None}, "block_table must hold integers"),
        ({"v_scale": np.ones((*SLOTS, 1), np.float16)}, "to be filled in"),
        ({"v_scale": read_only(np.ones((*SLOTS, 1)))}, "v_scale is read-only"),
        ({"v_scale": 1.0, "v": WITH_NAN}, "v holds a NaN"),
    ],
)
def test_a_bad_call_writes_nothing(changes, cause):
    given = arguments("int8", **{**per_token_scales(), **changes})
    # Generated code is the first to see a call on arrays, once its structure is known.
    append_to_pages(**arguments("int8", **per_token_scales()))
    append_to_pages(**arguments("int8", **per_token_scales(), **PACKED, cu_seqlens=[0, 2, 5]))
    given = {name: np.array(it) if type(it) is list else it for name, it in given.items()}
    before = copy.deepcopy(given)
    with pytest.raises(InputError, match=cause):
        append_to_pages(**given)
    np.testing.assert_equal(given, before)
