import os
import re
import subprocess
import sys

import pytest
from optional import require
from processes import linux_only

from anyattn._cli import main
from anyattn.workbench._bench import processes
from anyattn.workbench._bench.processes import ProbeError, fresh_group_text


@pytest.mark.parametrize(("size", "shown"), [(12_500_000, "12.5 MB"), (None, "skipped")])
def test_each_round_compiles_into_an_empty_cache_then_reuses_it(monkeypatch, size, shown):
    used = set()

    def probe(cache, threads, *arguments):
        seconds = 1 if cache in used else 100
        used.add(cache)
        return size if "memory" in arguments else seconds

    monkeypatch.setattr(processes, "_probe", probe)
    text = " ".join(fresh_group_text("startup", 1, 3).split())
    assert "compiling 100 s" in text and "cached 1.00 s" in text and shown in text
    assert len(used) == 3 and os.environ["ANYATTN_CACHE_DIR"] not in map(str, used)


def test_a_failing_process_is_reported_by_its_last_line():
    with pytest.raises(ProbeError, match=r"^anyattn.*ANYATTN_NUM_THREADS"):
        fresh_group_text("startup", threads=-1, rounds=1)


@pytest.mark.skipif(sys.platform not in ("linux", "darwin"), reason="peak memory is not reported")
def test_the_memory_probe_sees_scores_that_are_freed_again():
    script = """
import anyattn
from anyattn.workbench._bench.probe import extra_bytes
anyattn.attention = lambda q, k, v, causal: (q @ k.swapaxes(2, 3)).sum()
print(extra_bytes(4096))
"""
    printed = subprocess.check_output([sys.executable, "-c", script])
    assert int(printed) > 0.9 * 4096 * 4096 * 4


@pytest.fixture
def short_ring(monkeypatch):
    require("torch")
    monkeypatch.setattr(processes, "RING_TOKENS", 300)


@linux_only
def test_both_passes_get_a_row(short_ring, capsys):
    assert main(["bench", "--group", "ring", "--rounds", "2"]) == 0
    figures = r"( +[\d.]+ [mu]?s +~\d+%){2} +[\d.]+x\n"
    assert re.search(
        rf"300 tokens .*\nforward{figures}forward and backward{figures}", capsys.readouterr().out
    )


@linux_only
def test_a_wrong_ring_has_no_time(short_ring, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from anyattn import distributed\n"
        "right = distributed.ring_attention\n"
        "distributed.ring_attention = lambda *qkv, **options: right(*qkv, **options) * 1.0001\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(ProbeError, match="the ring is wrong"):
        fresh_group_text("ring", 1, 1)


def test_a_rank_that_fails_ends_the_measurement(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text(
        "import sys, time\nif sys.argv[1] == '1':\n    raise OSError('broken')\ntime.sleep(600)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(ProbeError, match="OSError: broken"):
        fresh_group_text("ring", 1, 1)


def test_without_pytorch_training_is_left_out(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["bench", "--group", "train", "--group", "ring"]) == 0
    assert "smollm-train, gpt2-dropout, ring" in capsys.readouterr().out
