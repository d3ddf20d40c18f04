"""The parts of `anyattn bench --suite gpu` that need no GPU."""

import csv

from support import visible_keys

from anyattn.workbench._bench.gpu.cases import GpuCase
from anyattn.workbench._bench.gpu.figures import Machine, Outcome, write_csv


def test_flops_count_only_visible_scores():
    case = GpuCase("variants", 2, 4, 1, 60, 60, 8, causal=True, window=9, documents=3)
    visible = visible_keys(
        (2, 4, 60, 60), causal=True, window=(9, 0), mask_mod=lambda b, h, i, j: i // 20 == j // 20
    )
    assert case.flops == 4 * 8 * visible.sum()


def test_the_csv_has_a_row_for_each_contender(tmp_path):
    case = GpuCase("decode", 1, 8, 2, 1, 1000, 125)
    outcome = Outcome(case, {"anyattn": 0.001}, {"cudnn": "=no, thanks"})
    write_csv(str(tmp_path / "gpu.csv"), Machine("H100", "2.11", "3.6", 3000.4), [outcome])
    ours, theirs = csv.DictReader((tmp_path / "gpu.csv").read_text().splitlines())
    assert ours == {
        "format": "1", "group": "decode", "case": "1x8x2x1x1000x125-float16",
        "contender": "anyattn", "ms": "0.0010", "rate": "1000", "unit": "GB/s", "fault": "",
        "gpu": "H100", "pytorch": "2.11", "triton": "3.6", "read_gb_s": "3000",
    }  # fmt: skip
    assert (theirs["ms"], theirs["fault"]) == ("", "failed: =no, thanks")
