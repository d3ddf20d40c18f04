import pytest
from optional import require

torch = require("torch")

from distributed import jobs  # noqa: E402
from distributed.cluster import needs_loopback  # noqa: E402
from distributed.whole import token_numbers  # noqa: E402

pytestmark = needs_loopback


@pytest.mark.parametrize(
    ("order", "tokens", "expected"),
    [
        ("contiguous", 7, [[0, 1, 2], [3, 4], [5, 6]]),
        ("zigzag", 8, [[0, 1, 6, 7], [2, 3, 4, 5]]),
        ("zigzag", 7, [[0, 1, 6], [2, 5], [3, 4]]),
        ("zigzag", 2, [[0], [1], [], []]),
    ],
)
def test_which_tokens_a_rank_gets(cluster, order, tokens, expected):
    arguments = [("shard", (torch.arange(tokens), 0), {"order": order})] * len(expected)
    assert [it.tolist() for it in cluster.run(jobs.call, arguments)] == expected


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize("lengths", [[4, 4], [0, 7, 2], [1, 0, 0, 6], [0, 0]], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int16], ids=str)
def test_gather_joins_shards_of_any_lengths(cluster, order, lengths, dtype):
    whole = torch.arange(6 * sum(lengths)).reshape(2, sum(lengths), 3).to(dtype)
    shards = [whole[:, tokens] for tokens in token_numbers(lengths, order)]
    for result in cluster.run(jobs.call, [("gather", (it, -2), {"order": order}) for it in shards]):
        torch.testing.assert_close(result, whole, rtol=0, atol=0)


def test_gradients_flow_back_through_shard(cluster):
    gradients = cluster.run(jobs.gradient_of_shard, [(torch.zeros(4), "zigzag")] * 2)
    assert [it.tolist() for it in gradients] == [[1, 0, 0, 1], [0, 1, 1, 0]]
