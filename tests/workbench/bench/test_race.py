import itertools
import types

import numpy as np
import pytest

from anyattn._problem.cases import Case
from anyattn.workbench._bench import race, timing
from anyattn.workbench._bench.contenders import Contender, Library
from anyattn.workbench._bench.oracle import exact_result
from anyattn.workbench._bench.variants import make_workload
from anyattn.workbench._bench.workload import Runnable

WORKLOAD = make_workload(Case("g", "n", 1, 1, 1, 8, 8, 8, 8))


def library(name, **calls):
    contenders = [
        Contender(form, lambda call=call: Runnable(call, np.asarray))
        for form, call in calls.items()
    ]
    return Library(name, "1", lambda workload, threads: contenders)


def test_wrong_and_failing_forms_have_no_time(single_call_turns):
    exact = exact_result(WORKLOAD)
    once = iter([exact])
    peer = library(
        "peer",
        right=lambda: exact,
        rough=lambda: exact.astype(np.float16),
        nan=lambda: exact * np.nan,
        raises=lambda: 1 / 0,
        raises_later=lambda: next(once),
    )
    broken = Library("broken", "1", lambda workload, threads: 1 / 0)
    outcomes = race.race(WORKLOAD, [peer, broken], threads=1, rounds=2)
    assert {it.form: it.fault and it.fault.split(":")[0] for it in outcomes} == {
        "right": None,
        "rough": "wrong",
        "nan": "wrong",
        "raises": "failed",
        "raises_later": "failed",
        "set-up": "failed",
    }
    assert [it.form for it in outcomes if it.times] == ["right"]


def test_turns_alternate_and_only_a_librarys_own_slow_forms_drop_out(monkeypatch):
    calls = {name: lambda: exact_result(WORKLOAD) for name in "abc"}
    seconds = {"a": iter([1, 4, 2]), "b": iter([9, 9]), "c": iter([50, 50, 50])}
    turns = []

    def scripted_turn(call, share):
        (name,) = [name for name in calls if calls[name] is call]
        turns.append(name)
        return next(seconds[name])

    monkeypatch.setattr(race, "time_turn", scripted_turn)
    libraries = [library("one", a=calls["a"], b=calls["b"]), library("two", c=calls["c"])]
    outcomes = race.race(WORKLOAD, libraries, threads=1, rounds=3)
    assert "".join(turns) == "abcabcac"
    assert [(it.seconds, timing.spread(it.times)) for it in outcomes] == [
        (2, 0.75),
        (9, 0),
        (50, 0),
    ]


def test_a_ratio_is_the_median_of_the_rounds_ratios():
    outcomes = [race.Outcome("anyattn", "", [1, 2, 10]), race.Outcome("peer", "", [3, 1, 30])]
    assert race.Measurement(None, outcomes).ratio == 3


def test_a_turn_waits_for_busy_workers_and_ignores_its_cold_call(monkeypatch):
    now, pauses = [0.0], []
    processor_seconds = iter([0, 0.02, 0.02, 0.04, 0.04, 0.04])
    clock = types.SimpleNamespace(
        perf_counter=lambda: now[0],
        process_time=lambda: next(processor_seconds),
        sleep=pauses.append,
    )
    costs = itertools.chain([0.09], itertools.repeat(1e-5))

    def call():
        now[0] += next(costs)

    monkeypatch.setattr(timing, "time", clock)
    assert timing.time_turn(call) == pytest.approx(1e-5)
    assert len(pauses) == 3


@pytest.mark.parametrize(
    ("seconds", "text"), [(2.5, "2.50 s"), (0.0371, "37.1 ms"), (2e-4, "200 us"), (5e-7, "0.50 us")]
)
def test_format_seconds(seconds, text):
    assert timing.format_seconds(seconds) == text
