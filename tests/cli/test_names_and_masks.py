import numpy as np
import pytest
from numpy.testing import assert_array_equal

from anyattn import InputError, attention
from anyattn._cli.masks import usable_mask
from anyattn._cli.names import SPELLINGS, assign_roles, role_of

PADDING = np.array([[1, 1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0]])


@pytest.mark.parametrize(
    "names",
    [
        "Q K V",
        "query key value attn_mask",
        "Queries Keys Values Mask",
        "query_states key_states value_states attention_mask",
        "layers.0.attn.q layers.0.attn.k layers.0.attn.v attentionMask",
        "inputs/xq inputs/k_cache inputs/v_cache attn.mask",
        "arr_0 arr_1 arr_2 arr_3",
        "arr_0 arr_1 arr_2 mask",
    ],
)
def test_usual_spellings(names):
    names = names.split()
    roles = assign_roles(names[::-1])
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
        ("arr_0 arr_1 arr_2 arr_3 arr_4", "name of 'arr_4'"),
        ("q k v out", "name of 'out'.*--ignore"),
        ("q k v arr_3", "name of 'arr_3'"),
        ("attn.q attn.k attn.v attn.q_proj.bias", "name of 'attn.q_proj.bias'"),
        ("q k v q_norm.scale", "name of 'q_norm.scale'"),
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


def test_a_prefix_says_whose_scale_it_is():
    roles = assign_roles(["l.0.q", "l.0.k", "l.0.v", "l.0.k.scale", "l.scale", "l.0.bias"])
    assert [roles[it] for it in ("k_scale", "scale", "bias")] == [
        "l.0.k.scale",
        "l.scale",
        "l.0.bias",
    ]


def test_no_name_has_two_roles():
    for role, others in SPELLINGS.items():
        assert {role_of(name) for name in (role, *others.split())} == {role}


def test_every_array_is_used_or_ignored_by_name(command, result_of, refusal, qkv):
    np.savez("in.npz", **qkv, scale=0.5, out=0, grad_q=0, grad_k=0)
    assert "'out', 'grad_q', 'grad_k'" in refusal("run", "in.npz", "--check")
    flags = ("--ignore", "out", "--ignore", "grad_*", "--ignore", "scale")
    assert_array_equal(result_of("in.npz", *flags), attention(**qkv))
    assert command("run", "in.npz", *flags).row("ignored") == "'scale', 'out', 'grad_q', 'grad_k'"
    assert "'scael' fits none" in refusal("run", "in.npz", "--ignore", "scael")


def test_a_saved_result_is_never_taken_for_a_mask(result_of, refusal):
    """With as many keys as columns, each of these would broadcast as one."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 8, 8), np.float32)
    out, lse = attention(q, k, v, return_lse=True)
    weights = attention(q, k, np.eye(8, dtype=np.float32)[None, None])
    for fourth in (out, out[0], out.astype(np.float64), lse, weights, np.float32(0.5)):
        np.savez("in.npz", q, k, v, fourth)
        assert "--ignore arr_3" in refusal("run", "in.npz")
    assert_array_equal(result_of("in.npz", "--ignore", "arr_3"), out)
    np.savez("in.npz", q, k, v[..., :5], weights)
    assert "attention weights" in refusal("run", "in.npz")
    keep = np.tri(8, dtype=bool)
    for mask, values in ((keep, v), (np.where(keep, 0, -np.inf), v), (q[0, 0], v[..., :5])):
        np.savez("in.npz", q, k, values, mask)
        expected = attention(q, k, values, mask=mask, backend="reference")
        assert_array_equal(result_of("in.npz", "--backend", "reference"), expected)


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
