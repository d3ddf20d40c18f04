"""A sequence's bits depend neither on its layout, its neighbours nor the threads."""

import numpy as np
import pytest
from ragged import Ragged, boundaries
from support import normal, random_mask, random_stored, with_offset

import anyattn

Q_LENGTHS = [1, 90, 4, 8, 0, 33, 1]
KV_LENGTHS = [1100, 90, 3, 530, 9, 1050, 512]
SIZES = {"heads": 4, "kv_heads": 2}


def plain(q_lengths):
    return Ragged.random(q_lengths, KV_LENGTHS, **SIZES).using(causal=True)


def loaded(q_lengths):
    """Nothing here depends on the batch index, which a sequence on its own would lose."""
    q = plain(q_lengths).q
    shape = (7, 2, 1100, 8)
    (k, k_scale), (v, v_scale) = (random_stored(shape, "int8", (7, 2, 1100, 1), n) for n in (1, 2))
    options = {
        "k_scale": k_scale,
        "v_scale": v_scale,
        "softcap": 5.0,
        "alibi_slopes": np.abs(normal(4)) / 50,
        "sinks": normal(4),
        "mask_mod": lambda b, h, i, j: (i + j + h) % 400 < 150,
        "return_lse": True,
    }
    return Ragged(q, k, v, q_lengths, KV_LENGTHS, options)


either_batch = pytest.mark.parametrize("build", [plain, loaded])


def alone(batch, b):
    rows, keys = batch.q_lengths[b], batch.kv_lengths[b]
    scales = {n: x[b, :, :keys] for n, x in batch.options.items() if n.endswith("_scale")}
    arrays = batch.q[b, :, :rows], batch.k[b, :, :keys], batch.v[b, :, :keys]
    return anyattn.attention(*arrays, **batch.options | scales)


def assert_each_sequence_as_if_alone(batch, out, lse):
    ends = boundaries(batch.q_lengths)
    for b in range(len(batch.q_lengths)):
        rows = slice(ends[b], ends[b + 1])
        own_out, own_lse = alone(batch, b)
        np.testing.assert_array_equal(out[rows].swapaxes(0, 1), own_out, f"sequence {b}")
        np.testing.assert_array_equal(lse[:, rows], own_lse, f"sequence {b}")


@either_batch
@pytest.mark.parametrize("threads", [1, 3])
def test_packed_sequences(build, threads):
    anyattn.set_num_threads(threads)
    batch = build(Q_LENGTHS)
    assert_each_sequence_as_if_alone(batch, *batch.check_varlen())


@either_batch
@pytest.mark.parametrize("page_size", [1, 7, 16, 256])
def test_pages_under_a_packed_q(build, page_size):
    batch = build(Q_LENGTHS)
    assert_each_sequence_as_if_alone(batch, *batch.check_paged(page_size, packed_q=True))


@either_batch
@pytest.mark.parametrize("queries", [1, 50], ids=["decode", "prefill"])
@pytest.mark.parametrize("page_size", [1, 7, 16, 256])
def test_pages(build, queries, page_size):
    batch = build([queries] * 7)
    options = with_offset(batch.options | {"kv_lengths": KV_LENGTHS}, queries)
    dense = anyattn.attention(batch.q, batch.k, batch.v, **options)
    for result, expected in zip(batch.check_paged(page_size), dense, strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("q_dtype", "stored", "size"),
    [
        *(("bfloat16", "float8_e4m3fn", size) for size in (40, 64, 136)),
        ("float32", "float8_e5m2", 65),
        ("float64", "float8_e4m3fn", 63),
    ],
)
def test_float8_rows_that_are_widened_in_runs(q_dtype, stored, size):
    lengths, shape = [70, 1, 200], (3, 2, 200, size)
    (k, k_scale), (v, v_scale) = (random_stored(shape, stored, (3, 2, 200, 1), n) for n in (1, 2))
    options = {"k_scale": k_scale, "v_scale": v_scale, "return_lse": True}
    batch = Ragged(normal((3, 6, 1, size), q_dtype), k, v, [1] * 3, lengths, options)
    assert_each_sequence_as_if_alone(batch, *batch.check_paged(7, packed_q=True))


@pytest.mark.parametrize("height", [2, 8, 9])
def test_strips_under_a_table_of_low_blocks(height):
    """The longer sequences are split along their keys as well."""
    blocks = random_mask((4, 45, 70), hidden=0.7)
    batch = plain(Q_LENGTHS).using(
        mask_mod=lambda b, h, i, j: anyattn.table(blocks)[h, i // height, j // 16]
    )
    anyattn.set_num_threads(3)
    results = batch.check_varlen()
    anyattn.set_num_threads(1)
    assert_each_sequence_as_if_alone(batch, *results)
