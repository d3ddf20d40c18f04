"""The refusal of calls whose queries may be padded, and the checks of `q_lengths`."""

import numpy as np
import pytest
from ragged import Ragged
from support import assert_accurate, assert_matches_reference, exact_attention, random_qkv

import anyattn
from anyattn import InputError, masks

QKV = random_qkv(6, 6, batch=2)
ON_POSITIONS = {
    "causal": True,
    "window": (None, 2),
    "alibi_slopes": np.float32([0.5]),
    "mask_mod": masks.Mask(lambda b, h, i, j: j > 0) & ~masks.chunked(2),
    "score_mod": lambda score, b, h, i, j, *, q_pos: score * (q_pos > j),
}


@pytest.mark.parametrize("name", ON_POSITIONS)
def test_fewer_keys_than_queries_need_a_way_out(name):
    options = {name: ON_POSITIONS[name], "backend": "reference"}
    message = rf"kv_lengths\[1\] is 4, .* 6 queries, so {name} .* q_lengths .* q_offset.*\(-2 "
    for function in (anyattn.attention, anyattn.explain):
        with pytest.raises(InputError, match=message):
            function(*QKV, kv_lengths=[6, 4], **options)
    assert_matches_reference(*QKV, kv_lengths=[6, 4], q_lengths=[6, 4], **options)
    assert_matches_reference(*QKV, kv_lengths=[6, 4], q_offset=[0, -2], **options)
    assert_matches_reference(*QKV, kv_lengths=[6, 0], **options)


@pytest.mark.parametrize(
    "options",
    [
        {"window": (None, None), "softcap": 3.0},
        {"mask_mod": ~masks.Mask(lambda b, h, i, j: j > i) | masks.chunked(2, q_offset=0)},
        {"mask_mod": masks.documents([0, 0, 1, 1, 2, 2], q_ids=[0, 1, 1, 1, 1, 1])},
    ],
)
def test_a_call_that_uses_no_position_is_not_refused(options):
    out = anyattn.attention(*QKV, kv_lengths=[6, 4], backend="reference", **options)
    assert_accurate(out, exact_attention(*QKV, kv_lengths=[6, 4], **options)[0])


def test_ragged_calls_compare_kv_lengths_with_each_sequences_own_queries():
    options = {"causal": True, "backend": "reference"}
    Ragged.random([9, 2], [9, 3]).using(**options).check_paged(4, packed_q=True)
    short = Ragged.random([2, 5], [9, 3]).using(**options)
    short.check_varlen()  # The offsets give both lengths.
    with pytest.raises(InputError, match=r"kv_lengths\[1\] is 2, .* 5 queries"):
        short.using(kv_lengths=[9, 2]).check_varlen()
    for packed_q in (False, True):
        with pytest.raises(InputError, match=r"kv_lengths\[1\] is 3, .* 5 queries"):
            anyattn.paged_attention(**short.as_paged(4, packed_q) | {"q_offset": None})


@pytest.mark.parametrize("lengths", [-1, 7, [1], [1, 7], [1.0, 2.0], True], ids=str)
def test_bad_q_lengths(lengths):
    with pytest.raises(InputError, match="q_lengths must"):
        anyattn.attention(*QKV, q_lengths=lengths)


def test_q_lengths_must_fit_their_packed_sequences():
    with pytest.raises(InputError, match=r"q_lengths\[0\] must be at most .* 2 queries, got 3"):
        Ragged.random([2, 5], [9, 9]).using(q_lengths=3).check_varlen()


def test_q_pos_must_be_keyword_only():
    with pytest.raises(InputError, match=r"kv_idx, \*, q_pos\)"):
        anyattn.attention(*QKV, mask_mod=lambda b, h, i, j, q_pos: j <= q_pos)


@pytest.mark.parametrize(("lengths", "skipped"), [([768, 192], 3 / 8), (1, 3 / 4), (0, 1)])
def test_explain_counts_padding_as_skipped(lengths, skipped):
    # Every processor's strips divide 192 rows.
    arrays, tiles = random_qkv(768, 256, batch=2), anyattn.Tiles(64, 64)
    explained = anyattn.explain(*arrays, q_lengths=lengths, tiles=tiles)
    assert explained.skipped >= skipped and (explained.skipped < 1 or lengths == 0)
