"""Every rank gets an error, and none is left waiting."""

import re

import pytest
from optional import require

torch = require("torch")

from distributed import jobs  # noqa: E402
from distributed.cluster import Cluster, needs_loopback  # noqa: E402

import anyattn  # noqa: E402
from anyattn import InputError, UnsupportedError  # noqa: E402

pytestmark = needs_loopback

ONES = torch.ones(1, 2, 4, 8)


def arguments(name="ring_attention", q=ONES, k=ONES, v=ONES, **options):
    return name, (q, k, v), options


def everywhere(tensor):
    return {"q": tensor, "k": tensor, "v": tensor}


def assert_raised(outcomes, kind, pattern):
    for outcome in outcomes:
        assert isinstance(outcome, kind), outcome
        assert re.search(pattern, str(outcome)), outcome


def assert_still_usable(cluster, ranks):
    for out in cluster.run(jobs.call, [arguments()] * ranks):
        torch.testing.assert_close(out, ONES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (everywhere(torch.ones(3, 2, 4, 8)), "the batch size: 1 on ranks 0, 2; 3 on rank 1"),
        (everywhere(ONES[0]), "the number of axes"),
        (everywhere(ONES.double()), "the dtypes"),
        (everywhere(ONES[..., :4]), "q's head size"),
        ({"q": torch.ones(1, 4, 4, 8)}, "q's heads"),
        ({"k": ONES[:, :1], "v": ONES[:, :1]}, "k's heads"),
        ({"v": ONES[..., :4]}, "v's head size"),
        ({"v": ONES.clone().requires_grad_()}, "whether gradients are needed"),
        ({"name": "sharded_decode"}, "the call"),
        ({"order": "zigzag"}, "order"),
        ({"layout": "bshd"}, "layout"),
        ({"causal": True}, "causal"),
        ({"scale": 1.0}, "scale"),
        ({"window": (1, 1)}, "window"),
        ({"q_offset": 0}, "q_offset"),
        ({"softcap": 5.0}, "softcap"),
        ({"alibi_slopes": [1.0, 2.0]}, "alibi_slopes"),
        ({"sinks": torch.ones(2)}, "sinks"),
        ({"dropout_p": 0.1}, "dropout_p"),
    ],
)
def test_ranks_that_disagree(cluster, change, message):
    outcomes = cluster.outcomes(jobs.call, [arguments(), arguments(**change), arguments()])
    assert_raised(outcomes, InputError, f"the ranks disagree on {message}")
    assert_still_usable(cluster, 3)


def test_ranks_that_disagree_on_a_seed_or_a_function(cluster):
    outcomes = cluster.outcomes(jobs.call, [arguments(dropout_p=0.5, seed=it) for it in (1, 2)])
    assert_raised(outcomes, InputError, "disagree on seed")
    outcomes = cluster.outcomes(jobs.call_variant, [(ONES, "holes"), (ONES, "hidden")])
    assert_raised(outcomes, InputError, "disagree on score_mod and mask_mod")


def test_a_table_that_only_the_last_rank_overruns(cluster):
    outcomes = cluster.outcomes(jobs.call_variant, [(ONES, "short table")] * 3)
    assert_raised(outcomes, InputError, "score_mod has an index out of range")
    assert_still_usable(cluster, 3)


def test_long_values_that_differ_only_at_the_end(cluster):
    many = everywhere(torch.ones(1000, 1, 1, 8))
    ranks = [arguments(**many, q_offset=[0] * 999 + [last]) for last in (0, 1)]
    assert_raised(cluster.outcomes(jobs.call, ranks), InputError, "disagree on q_offset")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"k": ONES[:, :, :3]}, InputError, "k and v must have the same length"),
        ({"q": ONES.numpy()}, InputError, "q must be a PyTorch tensor"),
        ({"order": "striped"}, InputError, "order must be"),
        ({"window": "\N{SNOWMAN}" * 5000}, InputError, "window must be"),
        ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
        ({"k": ONES.to(torch.int8)}, UnsupportedError, "quantised"),
        ({"softcap": torch.ones((), requires_grad=True)}, UnsupportedError, "softcap"),
        ({"mask_mod": abs}, InputError, "mask_mod must be a function of"),
        *(
            ({name: ONES}, UnsupportedError, f"not support {name}")
            for name in ("mask", "bias", "kv_lengths", "q_scale", "k_scale", "v_scale", "out")
        ),
    ],
)
def test_one_rank_with_bad_arguments(cluster, change, kind, message):
    *others, bad = cluster.outcomes(jobs.call, [arguments()] * 3 + [arguments(**change)])
    assert_raised([bad], kind, message)
    told = InputError if kind is TypeError else kind
    assert_raised(others, told, f"rank 3 raised {kind.__name__}: .*{message}")
    assert_still_usable(cluster, 4)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"q": ONES[:, :, :1]}, InputError, "disagree on the number of queries"),
        ({"kv_lengths": [5]}, InputError, "kv_lengths must lie from 0 to 4"),
        ({"q": ONES.clone().requires_grad_()}, UnsupportedError, "q requires gradients"),
    ],
)
def test_bad_decoding(cluster, change, kind, message):
    ranks = [arguments("sharded_decode"), arguments("sharded_decode", **change)]
    assert_raised(cluster.outcomes(jobs.call, ranks), kind, message)


@pytest.mark.parametrize(
    ("second", "kind", "message"),
    [
        ((ONES[..., :3], 2), InputError, "disagree on the other axes"),
        ((ONES.half(), 2), InputError, "disagree on the dtype"),
        ((ONES, 4), InputError, "dim must be a whole number from -4 to 3"),
        ((ONES.clone().requires_grad_(), 2), UnsupportedError, "requires gradients"),
    ],
)
def test_bad_gathering(cluster, second, kind, message):
    ranks = [("gather", (ONES, 2), {}), ("gather", second, {})]
    assert_raised(cluster.outcomes(jobs.call, ranks), kind, message)


@pytest.mark.parametrize(
    "call", [("gather", ONES, 2), ("sharded_decode", ONES, ONES, ONES)], ids=lambda call: call[0]
)
def test_a_tangent_is_refused_and_never_dropped(cluster, call):
    outcomes = cluster.outcomes(jobs.call_with_tangent, [call] * 2)
    assert_raised(outcomes, UnsupportedError, f"which {call[0]} does not give")


def test_ranks_that_differentiate_different_calls(cluster):
    outcomes = cluster.outcomes(jobs.differentiate_one_of_two, [(0,), (1,)])
    assert_raised(outcomes, InputError, "disagree on which call to differentiate")


def test_second_derivatives(cluster):
    outcomes = cluster.outcomes(jobs.differentiate_one_of_two, [(0, False), (0, True)])
    assert_raised(outcomes, UnsupportedError, "no second derivative")


def test_no_process_group():
    with pytest.raises(InputError, match="init_process_group"):
        anyattn.distributed.ring_attention(ONES, ONES, ONES)


def test_a_silent_rank_gives_a_time_out_and_a_dead_one_an_error(tmp_path):
    cluster = Cluster(tmp_path, 3)
    try:
        # Compiles the kernels, which could outlast the short time-out.
        cluster.run(jobs.differentiate_one_of_two, [(0,)] * 3)
        for kernel in ("forward", "backward"):
            *others, silent = cluster.outcomes(jobs.lose_a_rank, [("gives up", kernel)] * 3)
            assert isinstance(silent, MemoryError)
            assert_raised(others, RuntimeError, "Timed out|closed|reset")
            assert any("Timed out" in str(it) for it in others)
        *others, dead = cluster.outcomes(jobs.lose_a_rank, [("dies", "forward")] * 3)
        assert isinstance(dead, EOFError)
        assert_raised(others, RuntimeError, "Timed out|closed|reset|Broken pipe")
        assert not all("Timed out" in str(it) for it in others)
    finally:
        cluster.close()


def test_decoding_with_queries_that_differ(cluster):
    other = ONES.clone()
    other[0, 1, 3, 7] = 2
    ranks = [arguments("sharded_decode", q=q) for q in (ONES, other)]
    assert_raised(cluster.outcomes(jobs.call, ranks), InputError, "disagree on the checksum of q")
    assert_still_usable(cluster, 2)


def test_decoding_more_queries_than_the_whole_cache_has_keys(cluster):
    def ranks(length, **options):
        return [arguments("sharded_decode", causal=True, kv_lengths=length, **options)] * 2

    assert_raised(cluster.outcomes(jobs.call, ranks(1)), InputError, "pass q_offset")
    for out in cluster.run(jobs.call, ranks(1, q_offset=0)) + cluster.run(jobs.call, ranks(2)):
        torch.testing.assert_close(out, ONES)
