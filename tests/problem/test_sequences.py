"""Packed and paged calls: what is refused, and how."""

import numpy as np
import pytest

import anyattn


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


VARLEN = {
    "q": zeros(6, 4, 8),
    "k": zeros(9, 2, 8),
    "v": zeros(9, 2, 8),
    "cu_seqlens_q": [0, 2, 6],
    "cu_seqlens_k": [0, 5, 9],
}
PAGED = {
    "q": zeros(2, 4, 3, 8),
    "k_pages": zeros(5, 4, 2, 8),
    "v_pages": zeros(5, 4, 2, 8),
    "block_table": [[4, 0, 1], [2, 3, -1]],
    "kv_lengths": [9, 8],
}

VARLEN_REFUSED = [
    ("cu_seqlens_q", [1, 2, 6]),
    ("cu_seqlens_q", [0, 7, 6]),
    ("cu_seqlens_q", [0, -1, 6]),
    ("cu_seqlens_q", [0, 2, 5]),
    ("cu_seqlens_q", [0, 2, 7]),
    ("cu_seqlens_q", [0, 2**32 + 2, 6]),
    ("cu_seqlens_q", np.array([0, 7, 6], np.uint8)),
    ("cu_seqlens_q", np.array([0, 2**63 - 1, -(2**63) + 7, 6])),
    ("cu_seqlens_q", [0.0, 2.0, 6.0]),
    ("cu_seqlens_q", [[0, 2, 6]]),
    ("cu_seqlens_q", []),
    ("cu_seqlens_q", 6),
    ("cu_seqlens_q", None),
    ("cu_seqlens_k", [0, 10, 9]),
    ("cu_seqlens_k", [0, 5, 10]),
    ("cu_seqlens_k", [0, 9]),
    ("cu_seqlens_k", None),
    ("q", zeros(1, 6, 4, 8)),
    ("q", zeros(6, 8)),
    ("k", zeros(9, 8)),
    ("v", zeros(8, 2, 8)),
    ("kv_lengths", [5, 5]),
    ("kv_lengths", [-1, 4]),
    ("kv_lengths", [1, 1, 1]),
    ("q_offset", [0, 0, 0]),
    ("mask", zeros(3, 5, dtype=bool)),
    ("mask", zeros(4, 4, dtype=bool)),
    ("bias", zeros(3, 1, 4, 5)),
    ("bias", zeros(4, 4)),
    ("alibi_slopes", zeros(3, 4)),
    ("q_scale", zeros(9, 4, 1)),
    ("k_scale", zeros(2, 9, 1)),
    ("out", zeros(4, 6, 8)),
]
PAGED_REFUSED = [
    ("block_table", [[4, 0, 5], [2, 3, 0]]),
    ("block_table", [[4, 0, 1], [2, -1, 0]]),
    ("block_table", [[4, 0, 1], [2**32, 3, 0]]),
    ("block_table", np.array([[4, 0, 1], [2**63, 3, 0]], np.uint64)),
    ("block_table", [[4, 0, 1]]),
    ("block_table", [4, 0, 1]),
    ("block_table", [[4, 0, 1], [2, 3]]),
    ("block_table", zeros(2, 3)),
    ("block_table", zeros(2, 3, dtype=bool)),
    ("block_table", None),
    ("kv_lengths", [13, 8]),
    ("kv_lengths", [9, -1]),
    ("kv_lengths", [9, 8, 1]),
    ("kv_lengths", None),
    ("k_pages", zeros(5, 4, 8)),
    ("v_pages", zeros(4, 4, 2, 8)),
    ("v_pages", zeros(5, 3, 2, 8)),
    ("v_pages", zeros(5, 4, 1, 8)),
    ("mask", zeros(3, 8, dtype=bool)),
    ("bias", zeros(3, 8)),
    ("k_scale", zeros(4, 4, 2, 1)),
    ("v_scale", zeros(5, 4, 2, 8)),
]


def test_the_unchanged_calls_are_accepted():
    assert anyattn.varlen_attention(**VARLEN, backend="reference").shape == (6, 4, 8)
    assert anyattn.paged_attention(**PAGED, backend="reference").shape == (2, 4, 3, 8)


@pytest.mark.parametrize(("name", "value"), VARLEN_REFUSED)
def test_varlen_errors_name_the_argument(name, value):
    with pytest.raises(anyattn.InputError, match=rf"\b{name}\b"):
        anyattn.varlen_attention(**VARLEN | {name: value})


@pytest.mark.parametrize(("name", "value"), PAGED_REFUSED)
def test_paged_errors_name_the_argument_and_leave_out_alone(name, value):
    out = np.full_like(PAGED["q"], 7)
    with pytest.raises(anyattn.InputError, match=rf"\b{name}\b"):
        anyattn.paged_attention(**PAGED | {name: value}, out=out)
    assert (out == 7).all()


def test_a_page_is_checked_as_soon_as_a_length_reaches_it():
    with pytest.raises(anyattn.InputError, match=r"^block_table.*-1"):
        anyattn.paged_attention(**PAGED | {"kv_lengths": [9, 9]})


def test_boundaries_need_a_packed_q():
    with pytest.raises(anyattn.InputError, match=r"^q must be \(tokens"):
        anyattn.paged_attention(**PAGED, cu_seqlens_q=[0, 3, 6])


def test_pages_without_slots():
    pool = zeros(5, 0, 2, 8)
    with pytest.raises(anyattn.InputError, match=r"page|kv_lengths"):
        anyattn.paged_attention(**PAGED | {"k_pages": pool, "v_pages": pool})


@pytest.mark.parametrize("boundaries", [[0, 6], [0, 7, 6], [0, 2, 5]], ids=str)
def test_boundaries_of_a_packed_q_over_pages(boundaries):
    with pytest.raises(anyattn.InputError, match=r"cu_seqlens_q|block_table"):
        anyattn.paged_attention(**PAGED | {"q": VARLEN["q"]}, cu_seqlens_q=boundaries)


def test_out_may_not_overlap_the_pages():
    out = PAGED["v_pages"].reshape(-1)[:192].reshape(2, 4, 3, 8)
    with pytest.raises(anyattn.InputError, match=r"^out overlaps v"):
        anyattn.paged_attention(**PAGED, out=out)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [(anyattn.varlen_attention, VARLEN), (anyattn.paged_attention, PAGED)],
    ids=["varlen", "paged"],
)
def test_unknown_and_wrong_options_are_not_ignored(function, arguments):
    with pytest.raises(TypeError, match="is_causal"):
        function(**arguments, is_causal=True)
    with pytest.raises(anyattn.InputError, match="dropout_p"):
        function(**arguments, dropout_p=1.1)
