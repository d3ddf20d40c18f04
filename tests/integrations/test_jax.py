"""Ours beside `jax.nn.dot_product_attention`."""

import inspect

import numpy as np
import pytest
from frameworks.jax.oracle import SIZES, assert_close, jax, weighted
from optional import require
from support import normal, random_mask, random_qkv

import anyattn
from anyattn import InputError, UnsupportedError

ours, theirs = anyattn.integrations.jax.dot_product_attention, jax.nn.dot_product_attention

QKV = [x.swapaxes(1, 2) for x in random_qkv(29, 70, **SIZES)]
SOME_ROWS_EMPTY = random_mask((2, 1, 29, 70)) & (np.arange(29) % 5 != 0)[:, None]


def lengths(*values):
    return np.array(values, np.int32)


def test_the_signature():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    *shared, rate, deterministic = parameters(ours)
    assert shared == parameters(theirs)
    assert (rate[0], deterministic[0]) == ("dropout_rate", "deterministic")  # For Flax Linen.


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        (QKV, {"is_causal": True, "implementation": "xla"}),
        ([x[0] for x in QKV], {"local_window_size": 3, "scale": 0.7}),
        ([QKV[0], QKV[1][:, :9], QKV[2][:, :9]], {"local_window_size": (4, 1)}),
        (QKV, {"query_seq_lengths": lengths(7, 99), "key_value_seq_lengths": lengths(99, -1)}),
        (
            [*QKV, normal((4, 29, 70))],
            {"mask": SOME_ROWS_EMPTY, "query_seq_lengths": lengths(29, 11), "is_causal": True},
        ),
    ],
)
def test_results_and_gradients_are_jaxs(arrays, options):
    def run(function):
        def loss(arrays):
            out, residual = function(*arrays, **options, return_residual=True)
            # Apart, or the huge residuals of empty rows would drown the others.
            return weighted((out, residual)), (out, residual, residual.clip(-50))

        return jax.jit(jax.grad(loss, has_aux=True))(arrays)

    assert_close(run(ours), run(theirs))


def test_outside_jit_in_bfloat16_with_an_integer_bias():
    arrays, bias = [x.astype("bfloat16") for x in QKV], np.arange(70) % 3
    results = ours(*arrays, bias, return_residual=True)
    assert [x.dtype for x in results] == [arrays[0].dtype] * 2
    assert_close(results, jax.jit(lambda: theirs(*arrays, bias, return_residual=True))(), 1e-2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"implementation": "cudnn"}, UnsupportedError, "cudnn"),
        ({"implementation": "flash"}, InputError, "implementation must be"),
        ({"mask": normal((29, 70))}, InputError, "mask must be boolean"),
        ({"value": QKV[2].astype("float16")}, InputError, "one floating dtype"),
        ({"value": QKV[2][..., :4]}, InputError, "key and value both"),
        ({"query_seq_lengths": lengths(1)}, InputError, "query_seq_lengths must hold"),
        ({"local_window_size": (-1, 3)}, InputError, "window must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ours(**dict(zip(("query", "key", "value"), QKV, strict=True)) | options)


@pytest.mark.parametrize("how", ["eager", "grad of jit", "jit of grad", "vmap"])
def test_strict_settings_pass_where_jaxs_function_does(how):
    options = {
        "mask": SOME_ROWS_EMPTY,
        "query_seq_lengths": lengths(29, 11),
        "key_value_seq_lengths": lengths(70, 0),
        "return_residual": True,
    }

    def run(function):
        def loss(arrays, scale):
            out, residual = function(*arrays, scale=scale, **options)
            return (out**2).sum(), (out, residual.clip(-50))

        step = jax.grad(jax.jit(loss) if how == "grad of jit" else loss, (0, 1), has_aux=True)
        if how == "vmap":
            return jax.vmap(step, (0, None))([x[None] for x in QKV], 0.3)
        return (jax.jit(step) if how == "jit of grad" else step)(QKV, 0.3)

    expected = jax.jit(lambda: run(theirs))()
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_infs(True),
        jax.debug_nans(True),
    ):
        results = run(ours)
    assert_close(results, expected)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_seedless_dropout_on_closed_over_arrays_is_refused_under_jit(library):
    arrays = [require(library).asarray(x) for x in QKV]

    def attend(**options):
        return np.asarray(anyattn.attention(*arrays, layout="bshd", dropout_p=0.5, **options))

    with pytest.raises(InputError, match="needs a seed"):
        jax.jit(attend)()
    assert np.array_equal(jax.jit(lambda: attend(seed=1))(), attend(seed=1))
    assert not np.array_equal(attend(), attend())


@pytest.mark.parametrize("compiled", [False, True])
def test_strict_settings_pass_with_a_function_and_merge(compiled):
    def causal(score, b, h, i, j):
        return jax.numpy.where(j <= i, score, -np.inf)

    def attend(q, k, v):
        part = anyattn.attention(q, k, v, layout="bshd", score_mod=causal, return_lse=True)
        return anyattn.merge(*zip(part, part, strict=True), layout="bshd")[0]

    with jax.numpy_rank_promotion("raise"), jax.debug_infs(True), jax.debug_nans(True):
        out = (jax.jit(attend) if compiled else attend)(*map(jax.numpy.asarray, QKV))
    assert_close(out, theirs(*QKV, is_causal=True))
