"""The search runs real kernels here, but on a clock of the test's own."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
from recording import record
from support import random_qkv

import anyattn
from anyattn import Tiles, workbench
from anyattn._api import prepare
from anyattn._backends.dispatch import BACKENDS
from anyattn._backends.records import model
from anyattn._problem.cases import parse_problem
from anyattn.workbench._bench.suites import SUITES, Suite
from anyattn.workbench._bench.variants import make_workload
from anyattn.workbench._tune import running, search

NAME = "4x50x16x16x300xf32"
QKV = random_qkv(50, 300, heads=4, kv_heads=2, head_size=16, value_size=16)
BEST = Tiles(24, 48)


@pytest.fixture
def tune(monkeypatch):
    """`seconds(tiles, keys)` stands for each turn's time, and a trial takes a second."""
    monkeypatch.setattr(search, "_SIZES", [24, 48])
    monkeypatch.setattr(search, "_FURTHEST", 1000)
    monkeypatch.setattr(running.Budget, "_flops_per_second", 1e10)
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(search, "time", clock)
    monkeypatch.setattr(running, "time", clock)
    checked_calls = search.Trials.checked_calls

    def take_a_second(self, tiles):
        clock.now += 1
        return checked_calls(self, tiles)

    monkeypatch.setattr(search.Trials, "checked_calls", take_a_second)

    def run(seconds, problems=NAME, **options):
        def time_turn(call, share):
            return seconds(call.keywords["tiles"], call.args[1].shape[2])

        monkeypatch.setattr(search, "time_turn", time_turn)
        (result,) = workbench.tune(problems, kv_heads=2, **options).results
        return result

    return run


def sloping(tiles, keys):
    return 1 - 0.1 * (tiles.block_q == 24) - 0.1 * (tiles.block_kv == 48)


def test_the_search_joins_the_best_of_both_sizes_and_calls_use_it(tune):
    result = tune(sloping)
    assert (result.status, result.record.tiles, result.record.speedup) == ("tuned", BEST, 1.25)
    assert workbench.tuning_records() == (result.record,)
    assert anyattn.explain(*QKV).tiles == BEST


def test_a_gain_within_the_noise_is_not_kept(tune, records_file):
    drift = itertools.cycle([1, 1.2, 0.8])
    noisy = tune(lambda tiles, keys: next(drift) if tiles == Tiles() else 0.9)
    at_first = iter([0.9, 0.9])
    slight = tune(lambda tiles, keys: 1 if tiles == Tiles() else next(at_first, 0.99))
    for result in (noisy, slight):
        assert result.status == "unchanged" and "no clear gain" in result.note
    assert not records_file.exists()


def test_a_lucky_candidate_fails_the_fresh_measurement(tune):
    luck = iter([0.5, 0.5])
    result = tune(lambda tiles, keys: 1 if tiles == Tiles() else next(luck, 1))
    assert result.status == "unchanged" and result.note.startswith("1.00x")


def spoil(monkeypatch, is_wrong):
    def attention(*arrays, tiles=None, attend=anyattn.attention, **options):
        out = attend(*arrays, tiles=tiles, **options)
        return out * 1.001 if tiles and is_wrong(tiles) else out

    monkeypatch.setattr(anyattn, "attention", attention)


def test_wrong_output_is_rejected_however_fast(tune, monkeypatch):
    spoil(monkeypatch, lambda tiles: tiles.block_kv == 48)
    result = tune(sloping)
    assert result.record.tiles == Tiles(24, None)
    assert result.rejected[BEST].startswith("wrong: error 1.0e-03")


def test_a_wrong_default_is_a_failure(tune, monkeypatch):
    spoil(monkeypatch, lambda tiles: True)
    result = tune(sloping)
    assert result.status == "failed" and not workbench.Tuning(results=(result,)).ok


def test_no_trial_starts_that_the_budget_cannot_hold(tune):
    result = tune(sloping, max_seconds=2.5)
    assert result.tried == 1 and "--max-seconds ran out" in result.note


def test_like_problems_are_tuned_together_and_none_may_lose(tune):
    names = [NAME, "4x60x16x16x99xf32"]
    assert tune(sloping, names).record.problems == tuple(names)
    result = tune(lambda tiles, keys: 1 if tiles == Tiles() else 0.3 if keys == 99 else 1.1, names)
    assert result.status == "unchanged" and "one problem is slower" in result.note
    assert "an earlier record stays" in result.note and anyattn.explain(*QKV).tiles == BEST


def test_the_default_of_a_second_search_is_the_planners(tune):
    tune(sloping)
    seen = set()

    def seconds(tiles, keys):
        seen.add(anyattn.explain(*QKV, tiles=tiles).record)
        return sloping(tiles, keys)

    assert tune(seconds).record.speedup == 1.25 and seen == {None}


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("998x999999x64x64x999999xf32", {}, "past --max-gigabytes"),
        ("2x99999x16x16x99999xf32", {"max_gigabytes": 9}, "past --max-seconds"),
        ("2x4x2000x2000x4xf32", {}, "head sizes above 1024"),
    ],
)
def test_what_cannot_be_tuned_is_skipped(tune, name, options, reason):
    result = tune(sloping, name, **options)
    assert result.status == "skipped" and reason in result.note


@pytest.mark.parametrize("variant", ["packed", "drop-in", "jvp", "append-int8-prompt"])
def test_a_case_that_no_search_suits_is_skipped_alone(tune, monkeypatch, variant):
    plain = parse_problem(NAME, kv_heads=2)
    suite = Suite((replace(plain, name="other", variant=variant), plain))
    monkeypatch.setitem(SUITES, "mine", suite)
    monkeypatch.setattr(search, "time_turn", lambda call, share: 1)
    results = workbench.tune(suite="mine").results
    assert [(it.problems, it.status) for it in results] == [
        (("other",), "skipped"),
        ((NAME,), "unchanged"),
    ]


@pytest.mark.parametrize("variant", ["paged", "int8", "float8", "mla-int8", "softcap"])
def test_a_suites_case_is_filed_under_the_call_that_it_makes(variant):
    case = replace(parse_problem("4x1x16x16x64xf32", kv_heads=2), variant=variant)
    workload = make_workload(case)
    workload = workload.plain if variant == "paged" else workload
    problem = prepare(workload.q, workload.k, workload.v, **workload.options).problem
    assert running.likeness_of_case(case, BACKENDS["cpu"]) == model.likeness_of(
        BACKENDS["cpu"], problem, 1
    )


@pytest.mark.parametrize("queries", [1, 500])
@pytest.mark.parametrize("backend", ["cpu", "triton", "webgpu", "iree"])
def test_each_back_end_has_candidates_and_follows_their_records(backend, queries):
    problem = parse_problem(f"2x{queries}x16x16x900xf32").problem(BACKENDS[backend].array_device())
    walk = search.Candidates(BACKENDS[backend], [problem])
    found = list(iter(lambda: walk.next_to(Tiles()), None))
    assert 2 <= len(found) == len(set(found)) <= 18
    arrays = random_qkv(queries, 900, heads=2, kv_heads=2, head_size=16, value_size=16)
    default = anyattn.explain(*arrays, backend=backend)
    record(arrays, found[0], backend=backend)
    tuned = anyattn.explain(*arrays, backend=backend)
    assert tuned.record and tuned.tiles != default.tiles
