"""What the ranks compute, send and keep, and in which order."""

import itertools

import pytest
from optional import require

require("torch")

from distributed import jobs  # noqa: E402
from distributed.cluster import needs_loopback  # noqa: E402

pytestmark = needs_loopback

TOKENS = 32
TOKEN_BYTES = 2 * 8 * 4
both_passes = pytest.mark.parametrize("direction", ["forward", "backward"])


def traces(cluster, ranks=4, **options):
    return cluster.run(jobs.trace, [(TOKENS, options)] * ranks)


def values(events, kind):
    return [value for name, value in events if name == kind]


@both_passes
def test_hidden_blocks_are_not_computed(cluster, direction):
    blocks = [values(it[direction], "compute") for it in traces(cluster, causal=True)]
    assert blocks == [[(TOKENS, TOKENS)] * count for count in (1, 2, 3, 4)]


@both_passes
def test_zigzag_gives_every_rank_the_same_causal_work(cluster, direction):
    for trace in traces(cluster, causal=True, order="zigzag"):
        assert values(trace[direction], "compute") == [(TOKENS // 2, TOKENS // 2)] * 9


def test_a_step_sends_one_shard_and_backward_its_gradient_too(cluster):
    for trace in traces(cluster):
        assert values(trace["forward"], "send") == [TOKENS * TOKEN_BYTES] * 3
        assert values(trace["backward"], "send") == [TOKENS * TOKEN_BYTES] * 6


def test_a_window_sends_only_the_keys_that_it_reaches(cluster):
    ranks = traces(cluster, window=(5, 0))
    sent = [sum(values(it["forward"], "send")) / TOKEN_BYTES for it in ranks]
    assert sent == [5, 5, 5, 0]
    assert [sum(values(it["backward"], "send")) / TOKEN_BYTES for it in ranks] == [5, 10, 10, 5]
    assert values(ranks[2]["forward"], "compute") == [(TOKENS, TOKENS), (5, 5)]


def test_a_block_is_computed_between_starting_a_transfer_and_waiting_for_it(cluster):
    for trace in traces(cluster):
        kinds = [kind for kind, _ in itertools.groupby(name for name, _ in trace["forward"])]
        assert kinds == ["send", "compute", "wait"] * 3 + ["compute"]


def test_only_the_last_gradient_is_waited_for_with_nothing_computed_meanwhile(cluster):
    for trace in traces(cluster):
        ages, waited = [], []
        for name, _ in trace["backward"]:
            if name == "send":
                ages.append(0)
            elif name == "compute":
                ages = [age + 1 for age in ages]
            else:
                waited.append(ages[len(waited) // 4])  # A transfer is K and V, out and in.
        assert waited == [1] * 20 + [0] * 4


def test_what_is_saved_for_backward_does_not_grow_with_the_ranks(cluster):
    saved = {trace["saved"] for ranks in (2, 4) for trace in traces(cluster, ranks)}
    assert saved == {TOKENS * (4 * 8 + 3)}


def test_other_documents_are_neither_computed_nor_sent(cluster):
    ranks = cluster.run(jobs.trace_documents, [(TOKENS, [32, 26, 14, 56])] * 4)
    own = (TOKENS, TOKENS)
    for direction in ("forward", "backward"):
        blocks = [values(it[direction], "compute") for it in ranks]
        assert blocks == [[own], [own], [own, (8, 6)], [own, (TOKENS, 24)]]
    assert [sum(values(it["forward"], "send")) / TOKEN_BYTES for it in ranks] == [0, 6, 24, 0]
