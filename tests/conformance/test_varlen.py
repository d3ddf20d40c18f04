"""Packed sequences."""

import numpy as np
import pytest
from ragged import Ragged, boundaries
from support import normal, random_mask

import anyattn

LENGTHS = {
    "prefill": ([77, 130, 24, 200], [77, 130, 24, 200]),
    "decode": ([1, 1, 1, 1], [1100, 1, 513, 64]),
    "mixed": ([1, 90, 4, 8, 1, 7, 33], [700, 90, 3, 130, 0, 520, 20]),
    "some empty": ([0, 0, 40, 0, 2, 30, 0], [0, 9, 0, 0, 0, 70, 5]),
    "no queries": ([0, 0], [5, 9]),
    "no keys": ([3, 40], [0, 0]),
    "all empty": ([0, 0], [0, 0]),
    "one": ([50], [150]),
    "many": ([n % 11 for n in range(300)], [n % 13 for n in range(300)]),
}


@pytest.fixture
def mixed(backend):
    return Ragged.random(*LENGTHS["mixed"], heads=4, kv_heads=2).using(backend=backend)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "q_offset": 0}, {"window": (9, 2)}], ids=str
)
def test_lengths(backend, lengths, options):
    Ragged.random(*LENGTHS[lengths]).using(backend=backend, **options).check_varlen()


def test_no_sequences(backend):
    x = np.zeros((0, 2, 8), np.float32)
    out, lse = anyattn.varlen_attention(x, x, x, [0], [0], return_lse=True, backend=backend)
    assert (out.shape, lse.shape) == ((0, 2, 8), (2, 0))


def test_each_sequence_has_its_own_offset(mixed):
    mixed.using(causal=True, q_offset=[5, -3, 0, 200, 1, 512, 2]).check_varlen()


def test_kv_lengths_shorten_sequences_and_move_the_default_offset(mixed):
    mixed.k[0, :, 600:] = mixed.v[0, :, 600:] = np.nan
    mixed = mixed.using(causal=True, kv_lengths=[600, 50, 0, 130, 0, 513, 1])
    mixed.using(q_lengths=mixed.q_lengths).check_varlen()


def test_functions_get_the_sequence_and_indices_within_it(mixed):
    mixed.using(
        mask_mod=lambda b, h, i, j: (j + 3 * i + 5 * h + 7 * b) % 90 < 40,
        score_mod=lambda s, b, h, i, j: s + (j + 3 * i + 5 * h + 7 * b) % 11 * 0.3,
    ).check_varlen()


def test_slopes_for_each_sequence_and_sinks(mixed):
    mixed.using(alibi_slopes=np.abs(normal((7, 4))) / 8, sinks=normal(4)).check_varlen()


@pytest.mark.parametrize(("name", "dtype"), [("mask", "bool"), ("bias", "float32")])
def test_a_mask_or_bias_may_be_larger_than_the_longest_sequence(mixed, name, dtype):
    larger = random_mask((7, 4, 95, 720), dtype)
    out, _ = mixed.using(**{name: larger[..., :90, :700]}).check_varlen()
    again, _ = anyattn.varlen_attention(**mixed.using(**{name: larger}).as_varlen())
    np.testing.assert_array_equal(again, out)


@pytest.mark.parametrize("spoilt", range(7))
def test_nan_stays_in_its_sequence(mixed, spoilt):
    mixed.q[spoilt] = mixed.k[spoilt] = mixed.v[spoilt] = np.nan
    mixed.using(window=(1000, 1000), q_offset=0).check_varlen()


@pytest.mark.parametrize("kind", [list, np.int64, np.uint16])
def test_boundaries_of_any_integer_type(mixed, kind):
    call = mixed.as_varlen()
    call |= {name: kind(call[name]) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    np.testing.assert_array_equal(anyattn.varlen_attention(**call)[0], mixed.check_varlen()[0])


def test_equal_shapes_with_other_boundaries(backend):
    for lengths in ([1, 1, 98], [98, 1, 1], [33, 34, 33], [0, 100, 0]):
        Ragged.random(lengths, lengths[::-1]).using(backend=backend, causal=True).check_varlen()


def test_views_of_a_fused_projection_and_a_strided_out(backend):
    fused, ends = normal((100, 3, 2, 8))[::-1], boundaries([60, 1, 39])
    q, k, v = fused.swapaxes(0, 1)
    wider = np.full((2, 100, 11), 7, np.float32)
    out = wider.swapaxes(0, 1)[..., :8]
    assert anyattn.varlen_attention(q, k, v, ends, ends, out=out, backend=backend) is out
    copied = anyattn.varlen_attention(q.copy(), k.copy(), v.copy(), ends, ends, backend=backend)
    np.testing.assert_array_equal(out, copied)
    assert (wider[..., 8:] == 7).all()
