import numpy as np
import pytest
from optional import require

torch = require("torch")

from distributed import jobs  # noqa: E402
from distributed.cluster import needs_loopback  # noqa: E402
from support import (  # noqa: E402
    assert_result,
    exact_attention,
    random_mask,
    random_qkv,
    random_stored,
)

pytestmark = needs_loopback


def decode(cluster, q, shards, **options):
    """`shards` has each rank's k, v and options. All ranks must get the same bits."""
    arguments = []
    for k, v, own in shards:
        tensors = [torch.from_numpy(it.copy()) for it in (q, k, v)]
        arguments.append(("sharded_decode", tensors, options | own | {"return_lse": True}))
    first, *others = cluster.run(jobs.call, arguments)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    return tuple(it.numpy() for it in first)


def check(result, q, k, v, **options):
    assert_result(result, exact_attention(q, k, v, **options), q.dtype, {"return_lse": True})


def split(array, cuts, axis=2):
    return np.split(array, cuts, axis)


@pytest.mark.parametrize("cuts", [[40], [0, 99], [30, 30, 31]], ids=str)
@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "window": (65, None)},
        {"causal": True, "q_offset": [-2, 35]},
        {"softcap": 3.0, "alibi_slopes": [0.1, 0.0, 0.2, 0.01], "sinks": [1.0, 5.0, 0.0, -3.0]},
    ],
    ids=str,
)
def test_it_is_attention_over_the_joined_caches(cluster, cuts, queries, options):
    q, k, v = random_qkv(queries, 100, batch=2, heads=4, kv_heads=2)
    shards = [(*pair, {}) for pair in zip(split(k, cuts), split(v, cuts), strict=True)]
    check(decode(cluster, q, shards, **options), q, k, v, **options)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_other_dtypes_with_heads_after_tokens(cluster, dtype):
    q, k, v = (it.swapaxes(1, 2) for it in random_qkv(2, 50, heads=3, dtype=dtype))
    shards = [(*pair, {}) for pair in zip(split(k, [20], 1), split(v, [20], 1), strict=True)]
    options = {"layout": "bshd", "causal": True}
    check(decode(cluster, q, shards, **options), q, k, v, **options)


def test_unused_slots_hold_no_position_and_are_never_read(cluster):
    q, k, v = random_qkv(2, 30, batch=2, heads=2)
    in_use = np.array([[10, 3], [12, 12], [8, 0]])
    starts = in_use.cumsum(0) - in_use
    shards = []
    for rank in range(3):
        caches = np.full((2, 2, 2, 12, 8), np.nan, np.float32)
        for entry, (start, length) in enumerate(zip(starts[rank], in_use[rank], strict=True)):
            caches[:, entry, :, :length] = [it[entry, :, start : start + length] for it in (k, v)]
        shards.append((*caches, {} if rank == 1 else {"kv_lengths": in_use[rank]}))
    options = {"causal": True, "window": (13, None)}
    check(decode(cluster, q, shards, **options), q, k, v, kv_lengths=in_use.sum(0), **options)


def test_a_quantised_cache_with_a_mask(cluster):
    q, _, v = random_qkv(1, 40, heads=2)
    k, k_scale = random_stored(v.shape, "int8", (1, 2, 40, 1))
    mask = random_mask((1, 1, 1, 40))
    shards = [
        (k[:, :, part], v[:, :, part], {"k_scale": k_scale[:, :, part], "mask": mask[..., part]})
        for part in (slice(15), slice(15, None))
    ]
    check(decode(cluster, q, shards), q, k, v, k_scale=k_scale, mask=mask)
