import numpy as np
import pytest
from numpy.testing import assert_array_equal

from anyattn import InputError, attention
from anyattn.cli.masks import usable_mask
from anyattn.cli.names import assign_roles

PADDING = np.array([[1, 1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0]])


@pytest.mark.parametrize(
    "names",
    [
        "Q K V",
        "query key value attn_mask",
        "Queries Keys Values Mask",
        "query_states key_states value_states attention_mask",
        "layers.0.attn.q layers.0.attn.k layers.0.attn.v attentionMask",
        "inputs/xq inputs/k_cache inputs/v_cache attn_bias",
        "arr_0 arr_1 arr_2 arr_3",
        "arr_0 arr_1 arr_2 mask",
    ],
)
def test_usual_spellings(names):
    names = names.split()
    roles = assign_roles([*reversed(names), "q_proj.weight", "out"])
    assert roles == dict(zip(("q", "k", "v", "mask"), names, strict=False))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("q Q k v", "'q', 'Q' could be q"),
        ("0.q 0.k 0.v 1.q 1.k 1.v", "'0.q', '1.q' could be q"),
        ("q k v mask attn_mask", "could be mask"),
        ("arr_0 arr_1 arr_2 arr_3 mask", "could be mask"),
        ("q k weights", r"no array for v \(it holds 'q', 'k', 'weights'\)"),
        ("q arr_0 arr_1 arr_2", "no array for k, v"),
        ("arr_0 arr_1 arr_2 arr_3 arr_4", "5 unnamed"),
        ("q k v key_padding_mask", "keeps or hides"),
        ("", "no arrays"),
    ],
)
def test_unclear_names(names, cause):
    with pytest.raises(InputError, match=cause):
        assign_roles(names.split())


def test_positional_arrays_keep_their_order(result_of, qkv):
    np.savez("in.npz", *qkv.values())
    assert_array_equal(result_of("in.npz"), attention(**qkv))


def test_unused_arrays_are_listed(command, qkv):
    np.savez("in.npz", **qkv, scale=0.5)
    assert command("run", "in.npz").row("not used") == "'scale'"


@pytest.mark.parametrize("dtype", ["int64", "uint8", ">i4", "bool"])
def test_a_tokenizers_padding_mask(result_of, qkv, dtype):
    np.savez("in.npz", **qkv, attention_mask=PADDING.astype(dtype))
    expected = attention(**qkv, kv_lengths=[3, 6], backend="reference")
    np.testing.assert_allclose(result_of("in.npz"), expected, atol=1e-5)


def test_an_additive_mask(result_of, qkv):
    mask = np.where(np.tri(5, 7), np.float32(0.5), np.float32(-np.inf))
    np.savez("in.npz", **qkv, mask=mask)
    assert_array_equal(result_of("in.npz"), attention(**qkv, mask=mask))


@pytest.mark.parametrize(
    ("shape", "q_shape", "layout", "expected"),
    [
        ((2, 7), (2, 4, 5, 8), "bhsd", (2, 1, 1, 7)),
        ((2, 7), (2, 5, 2, 8), "bshd", (2, 1, 1, 7)),
        ((2, 7), (2, 5, 8), "bhsd", (2, 1, 7)),
        ((5, 7), (2, 4, 5, 8), "bhsd", (5, 7)),
        ((5, 7), (5, 8), "bhsd", (5, 7)),
        ((5, 7), (5, 4, 8), "bshd", (5, 7)),
        ((2, 5, 7), (2, 4, 5, 8), "bhsd", (2, 1, 5, 7)),
        ((4, 5, 7), (2, 4, 5, 8), "bhsd", (4, 5, 7)),
        ((7,), (7, 4, 5, 8), "bhsd", (7,)),
    ],
)
def test_axes_of_a_mask(shape, q_shape, layout, expected):
    mask = np.random.default_rng(0).random(shape) < 0.5
    assert usable_mask(mask, q_shape, layout).shape == expected


@pytest.mark.parametrize(
    ("mask", "q_shape", "cause"),
    [
        (PADDING, (2, 4, 2, 8), "batch or the queries"),
        (PADDING[:, None], (2, 2, 5, 8), "batch or the heads"),
        (PADDING * 2, (2, 4, 5, 8), "only 0 and 1, got 0 to 2"),
        (PADDING.astype(np.float32), (2, 4, 5, 8), "hide nothing"),
    ],
)
def test_ambiguous_masks(mask, q_shape, cause):
    with pytest.raises(InputError, match=cause):
        usable_mask(mask, q_shape, "bhsd")


def test_two_readings_that_agree_are_not_ambiguous():
    assert usable_mask(PADDING[[0, 0]], (2, 4, 2, 8), "bhsd").shape == (2, 1, 1, 7)
