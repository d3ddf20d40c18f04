import re
import sys

import pytest
from optional import require
from processes import linux_only

from anyattn._cli import main
from anyattn.workbench._bench import ring
from anyattn.workbench._bench.startup import ProbeError


@pytest.fixture
def short_ring(monkeypatch):
    require("torch")
    monkeypatch.setattr(ring, "TOKENS", 300)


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
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ProbeError, match="the ring is wrong"):
        ring.measure_ring(1)


def test_a_rank_that_fails_ends_the_measurement(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text(
        "import sys, time\nif sys.argv[1] == '1':\n    raise OSError('broken')\ntime.sleep(600)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ProbeError, match="OSError: broken"):
        ring.measure_ring(1)


def test_without_pytorch_training_is_left_out(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["bench", "--group", "train", "--group", "ring"]) == 0
    assert "): train, ring" in capsys.readouterr().out
