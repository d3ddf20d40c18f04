"""Work past a limit of the adapter is divided. The `limit` fixture checks each dispatch."""

from functools import partial

import numpy as np
import pytest
from ragged import Ragged
from support import assert_result, exact_attention, meaning_of, random_mask, random_qkv

import anyattn
from anyattn import webgpu

LIMITS = [
    {"binding_bytes": 4096},
    {"workgroups": 2},
    {"tiles_at_once": 1},
    {"flops_at_once": 100_000},
]


@pytest.mark.parametrize("place", [np.asarray, webgpu.to_device], ids=["host", "device"])
@pytest.mark.parametrize("queries", [2, 45])
@pytest.mark.parametrize("limits", LIMITS, ids=str)
def test_dense_calls_are_divided(limit, limits, queries, place):
    arrays = random_qkv(queries, 300, batch=3, heads=6, kv_heads=2)
    mask = random_mask((6, queries, 300))
    options = {"window": (250, 2), "kv_lengths": [300, 0, 131], "return_lse": True}
    options["q_lengths"] = [queries, 1, queries // 2]
    placed = [place(x) for x in (*arrays, mask)]
    dispatches = limit(**limits)
    result = anyattn.attention(*placed[:3], mask=placed[3], **options, backend="webgpu")
    assert len(dispatches) > 2
    exact = exact_attention(*arrays, mask=mask, **meaning_of(options))
    assert_result([np.asarray(x) for x in result], exact, arrays[0].dtype, options)


@pytest.mark.parametrize("form", ["varlen", "paged", "packed and paged"])
def test_ragged_calls_are_divided(limit, form):
    batch = Ragged.random([3, 0, 90, 1], [50, 9, 140, 0]).using(causal=True, return_lse=False)
    function = anyattn.varlen_attention if form == "varlen" else anyattn.paged_attention
    call = batch.as_varlen() if form == "varlen" else batch.as_paged(16, form != "paged")
    dispatches = limit(binding_bytes=6144)
    out = function(**call, backend="webgpu")
    assert len(dispatches) > 2
    np.testing.assert_allclose(out, function(**call, backend="reference"), atol=3e-6)


def test_a_table_larger_than_a_binding_is_refused(limit):
    limit(binding_bytes=4096)
    table = anyattn.table(np.zeros(2000, np.float32))
    call = partial(anyattn.attention, *random_qkv(40, 900, batch=9), backend="webgpu")
    with pytest.raises(anyattn.UnsupportedError, match="4,096 bytes of a binding"):
        call(score_mod=lambda score, b, h, i, j: score + table[j])


def test_more_buffers_than_a_kernel_can_have_are_refused(limit):
    limit(bindings=5)
    with pytest.raises(anyattn.UnsupportedError, match="needs 6 buffers"):
        anyattn.attention(*random_qkv(4, 9), mask=np.ones(9, bool), backend="webgpu")


def test_copies_are_divided(limit):
    values = np.arange(3 * 50 * 20, dtype=np.float32).reshape(3, 50, 20)
    array = webgpu.zeros((3, 60, 20))
    dispatches = limit(binding_bytes=1024, workgroups=2)
    array[:, 5:55] = values
    np.testing.assert_array_equal(array[::-1, 5:55, ::3].numpy(), values[::-1, :, ::3])
    assert len(dispatches) > 2


def test_an_index_out_of_range_in_a_late_part_leaves_out_on_the_device_alone(limit):
    arrays = random_qkv(4, 20, batch=3)
    placed, out = list(map(webgpu.to_device, arrays)), webgpu.zeros(arrays[0].shape)
    index, keep = np.array([0, 1, 2]), anyattn.table(np.array([True, True]))
    options = {"mask_mod": lambda b, h, i, j: keep[anyattn.table(index)[b]], "out": out}
    dispatches = limit(workgroups=1)
    with pytest.raises(anyattn.InputError, match="out of range"):
        anyattn.attention(*placed, **options)
    assert len(dispatches) > 2
    assert not out.numpy().any()
    index = np.array([0, 1, 1, 2])  # Still not provably in range.
    anyattn.attention(*placed, **options)
    assert_result(out.numpy(), exact_attention(*arrays), arrays[0].dtype, {})
