"""`score_mod` and `mask_mod` with jax.numpy's functions and with traced arrays."""

from functools import partial

import numpy as np
import pytest
from frameworks.jax.oracle import (
    FROM_COMPILED_CODE,
    SIZES,
    assert_close,
    assert_slopes,
    exact_loss,
    jax,
    jnp,
    weighted,
)
from support import exact_attention, index_grids, normal, random_qkv

import anyattn
from anyattn import InputError, UnsupportedError

Q, K, V = random_qkv(29, 70, **SIZES)
TABLE, IDS = normal((4, 70)), np.arange(70) // 13


def dense(function, *leaves):
    """What JAX itself makes of a function, at every position."""
    leaves = np.broadcast_arrays(*leaves)
    flat = (x.ravel().astype("f" if x.dtype.kind == "f" else "i") for x in leaves)
    return np.asarray(jax.jit(jax.vmap(function))(*flat)).reshape(leaves[0].shape)


def arithmetic(score, b, h, q_idx, kv_idx):
    apart = q_idx - kv_idx
    whole = apart // 7 + apart % 5 + jax.lax.div(apart, 9) + jax.lax.rem(apart, 4) + (h << 1 >> 1)
    smooth = jnp.tanh(score) ** 2 + jax.nn.softplus(score) + jax.nn.silu(score) + jnp.cos(score)
    stepped = jnp.round(apart / 4) / 9 + jnp.clip(score, -1, 1) + jnp.log1p(jnp.abs(apart))
    return jnp.where(~(apart == 3) | (b > 0), smooth + stepped + whole / 8, -jnp.inf)


def indexing(table, ids):
    def score_mod(score, b, h, q_idx, kv_idx):
        in_steps = table[h][q_idx] + table[h][3] + (2 * table)[:, 0][h] + table[1, q_idx - kv_idx]
        past_the_end = table[h, kv_idx + 20] + jnp.take(ids, 2 * kv_idx, fill_value=-1)
        gathered = table.at[h, kv_idx + 9].get(mode="clip") + anyattn.table(TABLE)[b, kv_idx]
        return score * table[0, 0] + (in_steps + past_the_end + gathered) / 3

    return score_mod


def test_arithmetic_and_its_gradients():
    def loss(q):
        return weighted(anyattn.attention(q, K, V, score_mod=arithmetic))

    def dense_loss(q):
        k, v = (np.repeat(x, 2, axis=1) for x in (K, V))
        scores = arithmetic(q @ k.swapaxes(2, 3) / 8**0.5, *index_grids((2, 4, 29, 70)))
        return weighted(jax.nn.softmax(scores) @ v)

    ours, theirs = (jax.jit(jax.value_and_grad(f))(Q) for f in (loss, dense_loss))
    assert_close(ours, theirs, 2e-5)


def test_indexing_means_what_it_does_in_jax():
    def attend(table, ids):
        return anyattn.attention(jnp.asarray(Q), K, V, score_mod=indexing(table, ids))

    arrays = jnp.asarray(TABLE), jnp.asarray(IDS)
    exact = exact_attention(Q, K, V, score_mod=lambda *x: dense(indexing(*arrays), *x))[0]
    assert_close(attend(*arrays), exact)
    assert_close(jax.jit(attend)(*arrays), exact)


@pytest.mark.parametrize("wrap", [anyattn.table, lambda ids: ids])
def test_traced_tables_and_numbers_are_read_at_each_call(wrap):
    def keeps(ids, prefix):
        return lambda b, h, q_idx, kv_idx: (ids[q_idx] == ids[kv_idx]) | (kv_idx < prefix)

    def loss(q, ids, prefix):
        mask_mod = anyattn.masks.chunked(40) & keeps(wrap(ids), prefix)
        return weighted(anyattn.attention(q, K, V, mask_mod=mask_mod, return_lse=True))

    differentiate = jax.jit(jax.grad(loss))
    for ids, prefix in ((IDS, 2), (IDS[::-1] // 2, 9)):
        exact = exact_loss(k=K, v=V, mask_mod=anyattn.masks.chunked(40) & keeps(ids, prefix))
        assert_slopes({"q": differentiate(Q, ids, prefix)}, exact, {"q": Q})


def test_a_traced_table_is_checked_when_the_call_runs():
    @jax.jit
    def attend(ids):
        return anyattn.attention(Q, K, V, mask_mod=lambda b, h, i, j: anyattn.table(ids)[j] > 0)

    with pytest.raises(FROM_COMPILED_CODE, match="mask_mod"):
        attend(IDS[:50]).block_until_ready()


def test_jax_functions_need_a_jax_call():
    with pytest.raises(InputError, match="only if q is a JAX array"):
        anyattn.attention(Q, K, V, score_mod=lambda s, *_: jnp.tanh(s))


def test_captured_values_and_slopes_have_gradients():
    def learned(table, gain):
        return lambda s, b, h, i, j: jnp.tanh(s * gain) * table[h, 0] + table[h, jnp.abs(i - j)]

    def loss(table, gain, slopes):
        options = {"alibi_slopes": slopes, "mask_mod": lambda b, h, i, j: j + gain < 60}
        return weighted(anyattn.attention(Q, K, V, score_mod=learned(table, gain), **options))

    def dense_loss(table, gain, slopes):
        k, v = (np.repeat(x, 2, axis=1) for x in (K, V))
        _, h, i, j = grids = index_grids((2, 4, 29, 70))
        scores = Q @ k.swapaxes(2, 3) / 8**0.5 - slopes[h] * abs(i + 41 - j)
        scores = jnp.where(j + gain < 60, learned(table, gain)(scores, *grids), -jnp.inf)
        return weighted(jax.nn.softmax(scores) @ v)

    values = jnp.asarray(TABLE), 0.7, jnp.arange(4.0) / 64
    ours, theirs = (jax.jit(jax.grad(f, (0, 1, 2)))(*values) for f in (loss, dense_loss))
    assert_close(ours, theirs, 5e-5)


def test_vectors_and_their_gradients():
    def learned(points, weights):
        def score_mod(score, b, h, q_idx, kv_idx):
            apart = points[q_idx] - points[kv_idx]
            angle = jnp.arctan2(apart[0], 1 + apart[-1] ** 2) + jnp.dot(apart[1:], weights[:2, h])
            near = jax.nn.gelu(apart, approximate=False).max() + apart[h] + jnp.any(apart > 1)
            waves = jnp.cos(jnp.arange(3.0) * score).sum() * jax.lax.stop_gradient(score)
            return score + angle + near + waves / 4 + jax.lax.erf(points[q_idx] @ weights[:, 0])

        return score_mod

    def loss(*tables):
        return weighted(anyattn.attention(Q, K, V, score_mod=learned(*tables)))

    def dense_loss(*tables):
        k, v = (np.repeat(x, 2, axis=1) for x in (K, V))
        leaves = Q @ k.swapaxes(2, 3) / 8**0.5, *index_grids((2, 4, 29, 70))
        return weighted(jax.nn.softmax(jnp.vectorize(learned(*tables))(*leaves)) @ v)

    tables = jnp.asarray(TABLE[:3].T), jnp.asarray(TABLE[:3, :4])
    ours, theirs = (jax.jit(jax.value_and_grad(f, (0, 1)))(*tables) for f in (loss, dense_loss))
    assert_close(ours, theirs, 5e-5)


WHOLE = normal((9, 4), "float64").clip(-2, 2) * 60 // 1
BYTES = WHOLE.astype(np.int8)


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (lambda x: jnp.dot(x, x, preferred_element_type=jnp.int32), (WHOLE**2).sum(1)),
        (
            lambda x: jnp.dot(*[x.astype("bfloat16")] * 2, preferred_element_type="f"),
            (WHOLE**2).sum(1),
        ),
        (jnp.bitwise_or.reduce, np.bitwise_or.reduce(BYTES, 1)),
        (jnp.bitwise_and.reduce, np.bitwise_and.reduce(BYTES, 1)),
        (
            lambda x: jax.lax.shift_right_arithmetic(x[0].astype("B"), np.uint8(2)),
            WHOLE[:, 0] // 4 % 256,
        ),
        (lambda x: jnp.square(jnp.array([x[0] / 2, 3])).sum(), WHOLE[:, 0] ** 2 / 4 + 9),
    ],
)
def test_narrow_and_partly_constant_vectors(function, exact):
    def score_mod(score, b, h, q_idx, kv_idx):
        return function(jnp.asarray(BYTES)[q_idx])

    q = jnp.zeros((9, 8))  # With one key, a row's lse is its score.
    assert_close(anyattn.attention(q, q[:1], q[:1], score_mod=score_mod, return_lse=True)[1], exact)


@pytest.mark.parametrize(
    "gain",
    [
        jax.nn.relu,
        jax.nn.softplus,
        lambda x: jax.nn.relu6(x) + abs(x) + jnp.hypot(x, 1),
        lambda x: jnp.sinc(x) + jnp.logaddexp2(x, 0),
        lambda x: jax.scipy.special.xlogy(x, 3.0) + jax.scipy.special.xlog1py(x, x + 2),
    ],
)
def test_functions_keep_their_derivatives_at_zero(gain):
    def loss(table):
        return weighted(
            anyattn.attention(q, k, v, score_mod=lambda s, b, h, i, j: s * gain(table[j]))
        )

    def dense_loss(table):
        return weighted(jax.nn.softmax(q @ k.T / 2 * gain(table)) @ v)

    with jax.enable_x64(True):
        (q, k, v), table = normal((3, 5, 4), "float64"), jnp.array([0.0, 0, 6, -1, 2])
        ours, exact = (
            jax.jit(partial(jax.jvp, jax.grad(f)))((table,), (table + 1,))
            for f in (loss, dense_loss)
        )
        assert_close(ours, exact, 1e-12)


@jax.custom_jvp
def own_rule(x):
    return x


own_rule.defjvps(lambda tangent, *_: 0 * tangent)


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, i, j: jax.lax.erf_inv(s), UnsupportedError, "uses erf_inv"),
        (lambda s, b, h, i, j: own_rule(jnp.abs(s)), UnsupportedError, "custom_jvp"),
        (lambda s, b, h, i, j: jax.scipy.special.entr(s), UnsupportedError, "custom_jvp"),
        (lambda s, b, h, i, j: jnp.asarray(TABLE)[h].sum(), InputError, "1 to 64"),
        (lambda s, b, h, i, j: (s * jnp.ones((3, 2)))[h, b], InputError, r"shape \(3, 2\)"),
        (
            lambda s, b, h, i, j: jax.lax.reshape(jnp.ones((9, 3, 3))[i], (3, 3), (1, 0))[0, h],
            UnsupportedError,
            "transpose",
        ),
        (lambda s, b, h, i, j: jnp.ones(3) * s, InputError, "one number"),
        (lambda s, b, h, i, j: s if jnp.abs(i) else 0, InputError, "JAX cannot trace score_mod"),
        (lambda s: s, InputError, "must be a function of"),
    ],
)
def test_refused_functions(score_mod, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda q: anyattn.attention(q, K, V, score_mod=score_mod), Q)


def test_positions_and_padding_under_jit():
    def decay(score, b, h, q_idx, kv_idx, *, q_pos, xp=jnp):
        return score - xp.abs(q_pos - kv_idx) / 16

    def options(xp):
        odd = anyattn.masks.Mask(lambda b, h, q_idx, kv_idx: xp.remainder(kv_idx, 2) == 1)
        return {"score_mod": partial(decay, xp=xp), "mask_mod": anyattn.masks.chunked(16) | odd}

    def loss(arrays, lengths):
        call = {"k": K, "v": V, "q_lengths": lengths, "return_lse": True}
        return weighted(anyattn.attention(**call, **arrays, **options(jnp)))

    lengths, arrays = np.array([29, 11]), {"q": Q.copy(), "scale": np.float32(0.3)}
    arrays["q"][1, :, 11:] = np.nan
    value, gradients = jax.jit(jax.value_and_grad(loss))(arrays, lengths)
    exact = exact_loss(k=K, v=V, q_lengths=lengths, **options(np))
    assert_close(value, exact(arrays), 2e-5)
    assert_slopes(gradients, exact, arrays)
