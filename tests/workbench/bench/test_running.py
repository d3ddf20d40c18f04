import csv
import os
from dataclasses import replace

import pytest
from optional import require

import anyattn
from anyattn import InputError, UnsupportedError
from anyattn._backends import dispatch
from anyattn._backends.cpu.mma import AMX, BFLOAT16_PAIRS, FMA
from anyattn._problem.cases import ONE_THREAD, ONNX_RUNTIME, Case, parse_problem
from anyattn.workbench._bench import budget, limits, race, running
from anyattn.workbench._bench.files.problems import read_problems
from anyattn.workbench._bench.files.results import read_results
from anyattn.workbench._bench.limits import fma_peak
from anyattn.workbench._bench.running import bench
from anyattn.workbench._bench.suites import SUITES, Suite
from anyattn.workbench._bench.variants import make_workload

pytestmark = pytest.mark.usefixtures("single_call_turns", "known_limits")

TINY = "1x8x8x8x8xf32"


@pytest.mark.parametrize(
    ("dtype", "size", "out_size"),
    [
        ("f32", 4, 4),
        ("f16", 2, 2),
        ("bf16", 2, 2),
        ("f8E4M3FNUZ", 1, 4),
        ("i8", 1, 4),
        ("i32", 4, 4),
    ],
)
def test_each_dtype_is_checked_and_counted_exactly(dtype, size, out_size):
    (row,) = bench(f"attention_2x3x5x7x11x{dtype}", rounds=1).results
    assert (row.B, row.M, row.N, row.K1, row.K2, row.dtype) == (2, 3, 5, 7, 11, dtype)
    assert (row.ok, row.status, row.checked) == (True, "ok", "whole")
    assert 0 < row.error < (1e-6 if out_size == 4 else 4e-3)
    assert row.flops == 2 * 2 * 3 * 11 * (7 + 5)
    assert row.bytes == 2 * (3 * 7 + 11 * 7 + 11 * 5) * size + 2 * 3 * 5 * out_size


def test_a_file_holds_the_figures_and_lists_its_problems_again(tmp_path, monkeypatch):
    monkeypatch.setattr(race, "time_turn", lambda call, share: 1e-6)
    path = tmp_path / "out.csv"
    run = bench(TINY, csv=path, tag="=1+1", rounds=2, threads=1)
    header, cells = csv.reader(path.read_text().splitlines())
    assert ",".join(header[:13]) == (
        "index,tag,name,B,M,N,K1,K2,dtype,mean_microseconds,arithmetic_intensity,tflops,ok"
    )
    assert ",".join(cells[:13]) == f"0,'=1+1,'{TINY},1,8,8,8,8,f32,1,2,0.002048,True"
    (row,) = read_results(path)
    assert (row.tag, row.name, row.rounds, row.threads) == ("=1+1", TINY, 2, 1)
    assert (row.roofline_share, row.peak_tflops, row.read_gbs, row.memory_gbs) == (
        0.0128,
        0.2,
        80,
        30,
    )
    assert row.error == pytest.approx(run.results[0].error, rel=1e-5)
    assert read_problems(path) == ([replace(parse_problem(TINY), group="=1+1")], [])


def test_finished_rows_are_on_disk_while_the_next_is_measured(tmp_path, monkeypatch):
    path, seen = tmp_path / "out.csv", []
    path.write_text("older results")

    def interrupting(case):
        seen.append(path.read_text())
        if len(seen) == 2:
            raise KeyboardInterrupt
        return make_workload(case)

    monkeypatch.setattr(running, "make_workload", interrupting)
    with pytest.raises(KeyboardInterrupt):
        bench([TINY, TINY], csv=path, rounds=1)
    assert seen == ["older results", path.read_text()]
    assert [row.ok for row in read_results(path)] == [True]
    assert os.listdir(tmp_path) == ["out.csv"]


def test_a_matrix_instruction_is_held_against_no_peak():
    assert fma_peak(products=AMX) == 0


def test_bfloat16_in_pairs_has_a_peak_of_its_own(monkeypatch):
    monkeypatch.setattr(limits, "MMAS", (replace(BFLOAT16_PAIRS, runs_on=bool), FMA))
    run = bench("2x3x5x7x11xf32", dtypes=["bf16", "f32"], rounds=1)
    assert [row.peak_tflops for row in run.results] == [0.4, 0.2]


def test_a_failure_does_not_end_the_suite(monkeypatch):
    def short_of_memory(case):
        if case.heads == 2:
            raise MemoryError
        return make_workload(case)

    monkeypatch.setattr(running, "make_workload", short_of_memory)
    run = bench(["2x8x8x8x8xf32", TINY], rounds=1)
    assert [(row.ok, row.note) for row in run.results] == [
        (False, "failed: MemoryError"),
        (True, ""),
    ]
    assert not run.ok and run.results[0].tflops is None


@pytest.mark.parametrize(
    ("name", "limit", "cause"),
    [
        ("999999999x" * 5 + "f32", {}, "--max-gigabytes"),
        ("64x4096x64x64x4096xf32", {"max_gigabytes": 0.25}, "--max-gigabytes 0.25"),
        ("1x65536x64x64x65536xf32", {"max_seconds": 10}, "--max-seconds 10"),
    ],
)
def test_a_problem_past_a_budget_is_skipped_before_it_allocates(name, limit, cause, monkeypatch):
    monkeypatch.setattr(running, "make_workload", lambda case: pytest.fail("it allocated"))
    monkeypatch.setattr(budget, "time_once", lambda call: 0.02)
    run = bench(name, **limit)
    (row,) = run.results
    assert run.ok and (row.ok, row.status) == (False, "skipped")
    assert cause in row.note and row.note in str(run)


def test_a_peer_that_would_hold_every_score_is_left_out_alone():
    case = parse_problem("8x8192x64x64x8192xf32")
    assert list(budget.Budget(30, 1, None, 1).peers_left_out(case, case.rivals)) == [ONNX_RUNTIME]


def test_rounds_stop_at_the_time_budget(monkeypatch):
    monkeypatch.setattr(
        race, "time", type("Clock", (), {"perf_counter": iter(range(0, 99, 4)).__next__})
    )
    run = bench(TINY, rounds=5, max_seconds=10)
    assert run.results[0].rounds == 2 and "2 of 5 rounds" in str(run)


def test_the_back_end_is_the_one_timed_and_what_it_lacks_is_skipped(monkeypatch):
    limited = replace(
        dispatch.BACKENDS["reference"], beyond_limits=lambda it: "causal" * (it.heads == 3) or None
    )
    monkeypatch.setitem(dispatch.BACKENDS, "reference", limited)
    too_wide_for_the_cpu = "1x8x8x1025x8xf64"
    done, skipped = bench(
        [too_wide_for_the_cpu, "3x8x8x8x8xf32"], backend="reference", rounds=1
    ).results
    assert (done.backend, done.ok, done.error) == ("reference", True, 0)
    assert skipped.note == 'skipped: the "reference" back end does not support causal'


def test_a_back_end_that_cannot_run_is_refused_at_once(monkeypatch):
    absent = replace(dispatch.BACKENDS["webgpu"], why_not_here=lambda device: "this machine")
    monkeypatch.setitem(dispatch.BACKENDS, "webgpu", absent)
    dispatch.forget_plans()
    with pytest.raises(UnsupportedError, match="this machine"):
        bench(TINY, backend="webgpu")


def test_webgpu_is_timed_on_arrays_that_stay_on_the_device(monkeypatch):
    require("wgpu")
    from anyattn import webgpu

    try:
        adapter = webgpu.adapter_name()
    except UnsupportedError as error:
        pytest.skip(str(error))
    results_timed = []
    monkeypatch.setattr(race, "time_turn", lambda call, share: results_timed.append(call()) or 1)
    (row,) = bench(TINY, backend="webgpu", rounds=1).results
    assert row.ok and adapter in row.machine and row.roofline_share is None
    assert [type(it) for it in results_timed] == [webgpu.DeviceArray]


def test_each_turn_has_its_own_threads_and_the_callers_come_back(monkeypatch):
    case = Case("threads", "t", 1, 1, 1, 8, 8, 8, 8, rivals=(ONE_THREAD,))
    monkeypatch.setitem(SUITES, "scaling", Suite((case,)))
    monkeypatch.setattr(race, "time_turn", lambda call, share: 1 / anyattn.get_num_threads())
    before = anyattn.get_num_threads()
    (row,) = bench(suite="scaling", threads=7, rounds=2).results
    assert row.ratio == pytest.approx(7) and row.peer_microseconds == {ONE_THREAD: 1e6}
    assert anyattn.get_num_threads() == before


def test_dtypes_replace_a_suites_own():
    run = bench(suite="bert", dtypes=["half", "i8"], max_gigabytes=1e-6)
    assert [(row.tag, row.name) for row in run.results] == [
        ("bert", f"attention_{sizes}x{dtype}")
        for sizes in ("12x384x64x64x384", "768x4096x64x64x64")
        for dtype in ("f16", "i8")
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"problems": [3]}, "problems must be a string"),
        ({"problems": "ours.csv"}, "after --problems"),
        ({"rounds": 0}, "rounds"),
        ({"max_seconds": float("nan")}, "max_seconds"),
        ({"max_gigabytes": 0}, "max_gigabytes"),
        ({"tag": "a\nb"}, "one line"),
        ({"csv": 3}, "csv must be a path"),
        ({"csv": "no/such/folder.csv"}, "folder does not exist"),
        ({"suite": "huge"}, "neighbours"),
        ({"suite": "llm", "cases": "attention_1x1024x64x64x1024"}, "1024xf16, .* and others"),
        ({"suite": "gpu", "backend": "cpu"}, "needs a GPU"),
        ({"groups": "train", "dtypes": "f16"}, "nothing is left"),
        ({"backend": "tpu"}, "backend must be"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(InputError, match=cause):
        bench(**arguments)


def test_results_never_replace_the_file_of_problems(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text(f"name\n{TINY}\n")
    with pytest.raises(InputError, match="input file"):
        bench(problems_file=path, csv=path)
