"""Tuning records made to order, in a file of the test's own."""

from dataclasses import replace

import pytest

from anyattn._api import prepare
from anyattn._backends import dispatch
from anyattn._backends.records import store
from anyattn._backends.records.model import TuningRecord, likeness_of
from anyattn.workbench._tune.managing import keep


@pytest.fixture(autouse=True)
def records_file(monkeypatch, tmp_path):
    """Kernels stay in the shared cache, so that none is compiled twice."""
    file = tmp_path / "tuning" / "records.json"
    monkeypatch.setattr(store, "path", lambda: file)
    dispatch.forget_plans()
    yield file
    dispatch.forget_plans()


def record(arrays, tiles, *, backend="cpu", causal=False, training=False):
    """Keeps and returns a record, as if a search on these arrays had found `tiles`."""
    problem = prepare(*arrays, causal=causal, backend="reference").problem
    q = problem.q._replace(device=dispatch.BACKENDS[backend].array_device())
    problem = replace(problem, q=q, training=training)
    made = TuningRecord(
        calls=likeness_of(dispatch.BACKENDS[backend], problem, problem.queries),
        tiles=tiles, problems=("mine",), fewest_heads=problem.batch * problem.heads,
        speedup=1.5, noise=0.02, threads=2, date="2026-01-01", release="0.1.0",
    )  # fmt: skip
    keep(made)
    return made
