from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from optional import require

from anyattn.workbench import _plots
from anyattn.workbench._bench import limits
from anyattn.workbench._bench.files import results
from anyattn.workbench._bench.files.results import read_results, write_results

OURS = str(Path(__file__).parents[1] / "workbench" / "bench" / "results-v1.csv")
THEIRS = "_$mi300$.csv"


@pytest.fixture(autouse=True)
def a_file_of_iree_kernel_benchmark(short_turns_in_an_empty_folder):
    require("matplotlib")
    Path(THEIRS).write_text(
        "index,tag,name,B,M,N,K1,K2,dtype,mean_microseconds,arithmetic_intensity,tflops,ok\n"
        "0,llm,attention_1x1024x64x64x1024xf16,1,1024,64,64,1024,f16,50.0,512.0,5.3687,True\n"
        "1,llm,attention_2x1024x64x64x1024xf16,2,1024,64,64,1024,f16,0.0,512.0,0.0,False\n"
    )


def texts(path):
    return {it.text for it in ElementTree.parse(path).iterfind(".//{*}text")}


def test_both_kinds_of_file_go_under_the_ceilings_that_ours_holds(command):
    status, out, _ = command("roofline", OURS, THEIRS, "-o", "plot.svg")
    ceilings = [line[9:] for line in out.splitlines() if line.startswith("ceiling: ")]
    assert status == 0 and "points: 4; rows left out, as not ok: 2" in out
    assert "points above every ceiling: 1;" in out
    assert ceilings == [
        f"{row.peak_tflops:.4g} TFLOP/s, {row.memory_gbs:.4g} GB/s "
        f"({dtypes} on {row.machine}, threads: 2)"
        for row, dtypes in zip(read_results(OURS)[1:], ["bf16", "f32, i8"], strict=False)
    ]
    assert {*ceilings, THEIRS, "results-v1.csv", "FLOP per byte", "i8"} <= texts("plot.svg")


def test_a_given_bandwidth_replaces_the_files_under_each_of_its_peaks():
    stored = _plots.roofline(OURS, "plot.svg").ceilings
    assert _plots.roofline(OURS, "plot.svg", bandwidth_gbs=7).ceilings == tuple(
        replace(it, bandwidth_gbs=7, source=f"bandwidth as given; {it.source}") for it in stored
    )


def test_a_ceiling_that_is_not_given_is_measured(command, monkeypatch):
    monkeypatch.setattr(limits, "memory_bandwidth", lambda: 30e9)
    status, out, _ = command("roofline", THEIRS, "-o", "plot.PNG", "--peak-tflops", "1307")
    assert status == 0 and "1307 TFLOP/s, 30 GB/s (peak as given; measured now" in out
    assert "above" not in out
    assert Path("plot.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_file_of_the_gpu_benchmark_is_drawn_under_its_own_bandwidth(command):
    path = OURS.replace("results-v1", "gpu-v1")
    out = command("roofline", path, "-o", "plot.svg", "--peak-tflops", "989").out
    assert "989 TFLOP/s, 3000 GB/s (peak as given; Example GPU)" in out and "points: 4;" in out
    assert command("roofline", path, "--peers", "-o", "peers.svg").out.endswith("cases: 4\n")
    assert {"cuDNN", "FlashAttention-2", "FlexAttention"} <= texts("peers.svg")


def test_the_peers_get_bars_or_past_forty_cases_points(command):
    rows = read_results(OURS)
    assert command("roofline", OURS, "--peers", "-o", "few.svg").out.endswith("cases: 3\n")
    assert {rows[0].name, f"{rows[0].ratio:.2f}x", "anyattn", "OpenVINO"} <= texts("few.svg")
    write_results("drift.csv", [replace(rows[0], ratio=1.23)])
    command("roofline", "drift.csv", "--peers", "-o", "drift.svg")
    assert "1.23x" in texts("drift.svg")
    write_results("many.csv", rows * 14)
    assert command("roofline", "many.csv", "--peers", "-o", "many.svg").out.endswith("cases: 42\n")
    assert {"cases, from the worst", "problems"} <= texts("many.svg")


def test_every_library_gets_a_bar_though_the_colours_run_out(command):
    times = dict.fromkeys(results._ALL_PEER_COLUMNS, 5.0)
    write_results("all.csv", [replace(read_results(OURS)[0], peer_microseconds=times)])
    command("roofline", "all.csv", "--peers", "-o", "all.svg")
    assert times.keys() <= texts("all.svg")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o plot.jpg", ".png or .svg"),
        ("-o no/plot.png", "folder does not exist"),
        ("missing.csv -o plot.png", "cannot read missing.csv"),
        ("-o plot.png --peak-tflops 0", "more than 0"),
        ("-o plot.png --bandwidth-gbs 1e300", "must lie from"),
        ("-o plot.png --peers", "has a peer's time"),
        ("-o plot.png --peers --peak-tflops 1", "no ceilings"),
    ],
)
def test_bad_requests(refusal, flags, cause):
    assert cause in refusal("roofline", THEIRS, *flags.split())
    assert not Path("plot.png").exists()


def test_without_matplotlib_it_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setattr(_plots, "find_spec", lambda name: None)
    assert "anyattn[plot]" in refusal("roofline", OURS, "-o", "plot.png")
