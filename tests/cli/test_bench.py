import re
from pathlib import Path

import pytest

import anyattn
from anyattn._problem.cases import PLAIN, Case
from anyattn.workbench._bench import limits, processes, race
from anyattn.workbench._bench.suites import SUITES, Suite


def test_problems_and_cases_get_a_row_each(command):
    Path("in.csv").write_text("name\n4x32x8x16x48xf32")
    flags = (
        "--problems in.csv --heads 2 --kv-heads 1 --causal --suite models --case tiny --rounds 2"
    )
    finished = command("bench", *flags.split(), "--threads", "1")
    assert finished.status == 0
    assert "threads: 1, rounds: 2" in finished.out
    figures = r" +[\d.]+ [mu]?s +~\d+% +[\d.]+ +\d+% +\d+%$"
    assert re.search(r"^4x32x8x16x48xf32 +2,2,1,32,48,16/8" + figures, finished.out, re.MULTILINE)
    assert re.search(r"^tiny +1,1,1,8,8,8" + figures, finished.out, re.MULTILINE)
    assert "startup" not in finished.out
    assert re.fullmatch(r"\[1/2\] 4x32x8x16x48xf32 .*s.*\n\[2/2\] tiny .*s.*\n", finished.err)


def test_our_own_wrong_result_has_no_time_and_exits_1(command, monkeypatch):
    attention = anyattn.attention
    monkeypatch.setattr(
        anyattn, "attention", lambda *arrays, **more: attention(*arrays, **more) + (not more)
    )
    finished = command("bench", "--case", "tiny")
    assert finished.status == 1
    assert re.search(r"^tiny +\S+ +wrong +- +- +-$", finished.out, re.MULTILINE)


def test_startup_group(command, monkeypatch):
    monkeypatch.setattr(processes, "LONG_TOKENS", 2048)
    finished = command("bench", "--group", "startup", "--rounds", "1")
    assert finished.status == 0
    assert re.search(r"compiling +[\d.]+ m?s\n.*cached +[\d.]+ [mu]?s\n", finished.out)
    assert re.search(r"2,048 tokens +([\d.]+ MB|skipped)", finished.out)


def test_compile_group(command):
    finished = command("bench", "--suite", "variants", "--group", "compile", "--rounds", "1")
    assert finished.status == 0
    assert re.search(r"first call +[\d.]+ m?s\n.*same process +[\d.]+ m?s\n", finished.out)


def test_a_cost_case_has_our_plain_form_for_its_rival(command, monkeypatch):
    case = Case("cost", "paged", 1, 2, 2, 1, 64, 8, 8, variant="paged", rivals=(PLAIN,))
    monkeypatch.setitem(SUITES, "variants", Suite((case,)))
    finished = command("bench", "1x8x8x8x8xf32", "--suite", "variants", "--rounds", "1")
    assert finished.status == 0
    assert re.search(r"^problems .* bandwidth$", finished.out, re.MULTILINE)
    assert re.search(r"^paged .* [\d.]+x +anyattn, plain contiguous$", finished.out, re.MULTILINE)


def test_shares_are_of_the_runs_best_peak_and_the_cases_best_bandwidth(command, monkeypatch):
    monkeypatch.setattr(race, "time_turn", lambda call, share: 1.0)
    # Each case takes 2048 FLOPs and moves 1024 bytes.
    peaks = iter([1000, 2000, 8192, 3000])
    monkeypatch.setattr(limits, "fma_peak", lambda share, products: next(peaks))
    bandwidths = iter([2048, 500, 500, 10240])
    monkeypatch.setattr(limits, "read_bandwidth", lambda size, share: next(bandwidths))
    finished = command("bench", "1x8x8x8x8xf32", "1x8x8x8x8xf32", "--rounds", "2")
    shares = re.findall(r" (\d+)% +(\d+)%$", finished.out, re.MULTILINE)
    assert shares == [("25", "50"), ("25", "10")]


def test_an_interrupted_run_prints_the_rows_it_has(command, monkeypatch):
    peaks = [1e11]

    def interrupt_the_second_case(share, products):
        if not peaks:
            raise KeyboardInterrupt
        return peaks.pop()

    monkeypatch.setattr(limits, "fma_peak", interrupt_the_second_case)
    finished = command("bench", "1x8x8x8x8xf32", "2x8x8x8x8xf32", "--rounds", "1")
    assert finished.status == 130
    assert "1x8x8x8x8xf32" in finished.out and "2x8x8x8x8xf32" not in finished.out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("bert", "not a problem name"),
        ("1x8x8x8x8xf32 --causal bert", "'bert' is not a problem name"),
        ("--suite huge", "neighbours"),
        ("--case berts", "bert, vit"),
        ("--suite neighbours --group startup", "prefill, half"),
        ("--rounds 0", "--rounds"),
        ("--causal", "apply to a PROBLEM"),
        ("1x8x8x8x8xf32 --group decode", "add --suite"),
        ("1x8x8x8x8xf32 --tag x", "--csv"),
        ("--group startup --csv out.csv", "these groups give none"),
        ("--problems missing.csv", "cannot read missing.csv"),
    ],
)
def test_bad_requests(command, flags, cause):
    status, _, errors = command("bench", *flags.split())
    assert status == 2
    assert errors.count("\n") == 1 and cause in errors
