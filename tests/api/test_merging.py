import itertools

import numpy as np
import pytest
from optional import require
from support import FLOATING, assert_accurate, exact_attention, normal, random_qkv, relative_error

import anyattn
from anyattn import InputError, UnsupportedError
from anyattn._api.merging import merge

OUTS, LSES = normal((2, 3, 5, 4)), normal((2, 3, 5), seed=1)


def split_attention(q, k, v, cuts, layout="bhsd", **options):
    axis = -3 if layout == "bshd" and q.ndim > 2 else -2
    pairs = zip(np.split(k, cuts, axis), np.split(v, cuts, axis), strict=True)
    parts = [anyattn.attention(q, *kv, layout=layout, return_lse=True, **options) for kv in pairs]
    return zip(*parts, strict=True)


@pytest.mark.parametrize("rank", [2, 3, 4])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("named", [False, True])
def test_parts_give_attention_over_all_the_keys(rank, layout, named):
    arrays = random_qkv(5, 40, batch=2, heads=4, kv_heads=2, value_size=6)
    q, k, v = (x[(0,) * (4 - rank)] for x in arrays)
    if layout == "bshd" and rank > 2:
        q, k, v = (x.swapaxes(-2, -3) for x in (q, k, v))
    out, lse = merge(
        *split_attention(q, k, v, [1, 17, 17], layout), layout=layout if named else None
    )
    exact, exact_lse = exact_attention(q, k, v, layout=layout)
    assert (out.dtype, lse.dtype) == (np.float32, np.float32)
    assert_accurate(out, exact)
    np.testing.assert_allclose(lse, exact_lse, rtol=1e-6)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_as_many_heads_as_queries_need_a_layout(layout):
    q, k, v = random_qkv(3, 20, heads=3)
    if layout == "bshd":
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    parts = tuple(split_attention(q, k, v, [7], layout))
    with pytest.raises(InputError, match="as many heads as queries"):
        merge(*parts)
    assert_accurate(merge(*parts, layout=layout)[0], exact_attention(q, k, v, layout=layout)[0])


def test_one_head_and_one_query_need_no_layout():
    q, k, v = random_qkv(1, 20, batch=2, heads=1)
    assert_accurate(merge(*split_attention(q, k, v, [7], "bhsd"))[0], exact_attention(q, k, v)[0])


def test_no_framework_guesses_the_layout():
    torch, outs, lses = require("torch"), normal((2, 1, 3, 3, 8)), normal((2, 1, 3, 3))
    with pytest.raises(InputError, match="as many heads as queries"):
        merge(torch.tensor(outs, requires_grad=True), torch.tensor(lses))
    with pytest.raises(InputError, match="as many heads as queries"):
        require("jax").jit(merge)(outs, lses)


def test_packed_sequences():
    q, k, v = normal((7, 2, 8)), normal((12, 2, 8), seed=1), normal((12, 2, 8), seed=2)
    halves = [
        anyattn.varlen_attention(q, k[it], v[it], [0, 3, 7], [0, 2, 6], return_lse=True)
        for it in (slice(0, None, 2), slice(1, None, 2))
    ]
    out, _ = merge(*zip(*halves, strict=True))
    assert_accurate(out[:3], exact_attention(q[:3], k[:4], v[:4], layout="bshd")[0])
    assert_accurate(out[3:], exact_attention(q[3:], k[4:], v[4:], layout="bshd")[0])


@pytest.mark.parametrize("dtype", FLOATING)
def test_many_parts_are_summed_wide_and_rounded_once(dtype):
    outs = (normal((300, 4, 16)) + 3).astype(dtype)
    lses = normal((300, 4), "float64" if dtype == "float64" else "float32", seed=1)
    weights = np.exp(lses.astype(np.float64))
    out, lse = merge(outs, lses)
    assert (out.dtype, lse.dtype) == (outs.dtype, lses.dtype)
    exact = np.einsum("pq,pqd->qd", weights / weights.sum(0), outs.astype(np.float64))
    assert_accurate(out, exact)


def test_stacked_arrays_are_sequences_and_inputs_are_left_alone():
    outs, lses = OUTS.copy(), LSES.copy()
    outs.flags.writeable = lses.flags.writeable = False
    for given in itertools.product([outs, list(outs)], [lses, tuple(lses)]):
        np.testing.assert_equal(merge(*given), merge(OUTS, LSES))
    np.testing.assert_equal((outs, lses), (OUTS, LSES))


def test_one_part_comes_back_as_a_copy():
    out, lse = merge(OUTS[:1], LSES[:1])
    np.testing.assert_equal((out, lse), (OUTS[0], LSES[0]))
    assert not np.shares_memory(out, OUTS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("junk", [np.nan, np.inf, 7.0])
def test_empty_rows_add_nothing(junk):
    outs, lses = OUTS.copy(), LSES.copy()
    outs[0], lses[0] = junk, -np.inf
    outs[1, 2], lses[1, 2] = junk, -np.inf
    out, lse = merge(outs, lses)
    np.testing.assert_equal((out[:2], lse[:2]), (OUTS[1, :2], LSES[1, :2]))
    assert not out[2].any() and (lse[2] == -np.inf).all()


@pytest.mark.filterwarnings("error")
def test_nan_stays_in_its_row():
    outs, lses = OUTS.copy(), LSES.copy()
    lses[0, 0, 0] = np.nan
    outs[1, 1, 1], lses[1, 1, 1] = np.nan, -1e30
    out, lse = merge(outs, lses)
    assert np.argwhere(np.isnan(out).any(-1)).tolist() == [[0, 0], [1, 1]]
    assert np.argwhere(np.isnan(lse)).tolist() == [[0, 0]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_huge_lse(dtype):
    huge = np.finfo(dtype).max
    lses = np.array([[huge, -huge, huge], [huge, -huge, -huge]], dtype)
    out, lse = merge(np.array([[[1]] * 3, [[3]] * 3], dtype), lses)
    assert out.ravel().tolist() == [2, 2, 1]
    assert lse.tolist() == [huge, -huge, huge]


def test_no_queries():
    out, lse = merge(OUTS[:, :, :0], LSES[:, :, :0])
    assert (out.shape, lse.shape) == ((3, 0, 4), (3, 0))


@pytest.mark.parametrize("stacked", [False, True])
def test_torch(stacked):
    torch = require("torch")
    outs, lses = torch.tensor(OUTS).bfloat16(), torch.tensor(LSES)
    out, lse = merge(outs, lses) if stacked else merge(list(outs), list(lses))
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(out.float(), (outs * lses.softmax(0)[..., None]).sum(0)) < 2**-8
    torch.testing.assert_close(lse, lses.logsumexp(0))


def test_gradients_are_refused():
    torch = require("torch")
    lses = torch.tensor(LSES, requires_grad=True)
    with pytest.raises(UnsupportedError, match="lses requires gradients"):
        merge(OUTS, lses)
    with torch.no_grad():
        np.testing.assert_equal(merge(OUTS, lses)[0], merge(OUTS, LSES)[0])


def test_under_torch_compile():
    torch = require("torch")
    compiled = torch.compile(lambda o, s: merge(o * 2, s, layout="bhsd")[0] + 1, backend="eager")
    for outs in (OUTS, -OUTS):
        out = compiled(torch.tensor(outs), torch.tensor(LSES))
        np.testing.assert_equal(out.numpy(), merge(outs * 2, LSES)[0] + 1)


def test_dlpack():
    class Exported:
        def __init__(self, array):
            self.__dlpack__ = array.__dlpack__

    np.testing.assert_equal(merge(list(map(Exported, OUTS)), Exported(LSES)), merge(OUTS, LSES))


@pytest.mark.parametrize(
    ("outs", "lses", "layout", "cause"),
    [
        ([], [], None, "at least one part"),
        (np.zeros(()), LSES, None, "at least one part"),
        (iter(OUTS), LSES, None, "sequence of arrays"),
        ([OUTS[0], None], LSES, None, r"outs\[1\] must be a NumPy array"),
        (OUTS, LSES[:1], None, "2 and 1"),
        ([OUTS[0], OUTS[1, :2]], LSES, None, r"outs\[1\] must be float32 of shape \(3, 5, 4\)"),
        ([OUTS[0], OUTS[1].astype("float16")], LSES, None, "got float16"),
        (OUTS.astype("int32"), LSES, None, "got dtype int32"),
        (OUTS.astype("complex64"), LSES, None, "real numbers"),
        (OUTS[:, 0, 0], LSES[:, 0, 0], None, "2 to 4 axes"),
        (OUTS, LSES[..., None], None, r"\(3, 5\) in layout \"bhsd\" or \(5, 3\)"),
        (OUTS, LSES, "bshd", r"must be \(5, 3\)"),
        (OUTS, LSES, "sbhd", "layout must be"),
    ],
)
def test_bad_arguments(outs, lses, layout, cause):
    with pytest.raises(InputError, match=cause):
        merge(outs, lses, layout=layout)


def test_three_axes_with_as_many_heads_as_queries_need_a_layout():
    q, k, v = (x[0].swapaxes(0, 1) for x in random_qkv(4, 10, heads=4))
    outs, lses = split_attention(q, k, v, [3], layout="bshd")
    with pytest.raises(InputError, match="layout"):
        merge(outs, lses)
    assert_accurate(merge(outs, lses, layout="bshd")[0], exact_attention(q, k, v, layout="bshd")[0])
