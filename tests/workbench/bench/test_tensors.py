"""The calls suite, whose cases run on PyTorch tensors."""

import numpy as np
import pytest
from optional import require

from anyattn import workbench
from anyattn.workbench._bench import timing
from anyattn.workbench._bench.oracle import Check
from anyattn.workbench._bench.suites import SUITES
from anyattn.workbench._bench.workload import Workload, make_workload

torch = require("torch")
tensors = require("anyattn.workbench._bench.tensors")

CASES = {case.name: case for case in SUITES["calls"].cases}


@pytest.fixture(autouse=True)
def few_views(monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)


def test_every_call_is_right_and_has_a_ratio(single_call_turns, known_limits):
    run = workbench.bench(suite="calls", rounds=1)
    assert [(row.name, row.status, row.note) for row in run.results] == [
        (name, "ok", "") for name in CASES
    ]
    assert all(row.ratio > 0 for row in run.results)
    assert [row.fastest_peer for row in run.results[:3]] == [
        *["PyTorch SDPA"] * 2,
        "anyattn, plain repeated shapes",
    ]


def test_new_views_never_repeat_and_do_the_work_of_the_repeated_ones():
    def calls_of(workload):
        seen = []
        runnable = tensors.through(lambda *qkv: seen.append(qkv), workload)
        for _ in range(2):
            runnable.before_turn()
            for _ in range(40):  # More than were made ahead.
                runnable.call()
        return seen

    workload = make_workload(CASES["new-shapes"])
    new, repeated = calls_of(workload), calls_of(workload.plain)
    for index, repeated_forms in enumerate((1, 16, 16)):
        assert len({it[index].stride() for it in new}) == 80
        assert len({(it[index].shape, it[index].stride()) for it in repeated}) == repeated_forms
        assert [it[index].shape for it in new] == [it[index].shape for it in repeated]
    check = Check(Workload(*(np.asarray(it) for it in new[-1]), {}))
    assert check.error(workload.function(*new[-1]).numpy()) < check.bound
