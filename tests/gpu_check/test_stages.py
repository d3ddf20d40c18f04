import re
import sys
from pathlib import Path

import pytest

from gpu_check import __main__ as gpu_check

ROOT = Path(__file__).parents[2]


def test_the_stages_name_tests_that_exist():
    words = [
        str(it) for stage in gpu_check.stages(Path()).values() for line in stage for it in line
    ]
    paths = {word for word in words if word.startswith("tests/")}
    assert len(paths) > 5
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_sanitizer_watches_every_kernel():
    sources = (ROOT / "src/anyattn/_backends/triton/execution.py").read_text()
    kernels = set(re.findall(r"(?:forward|backward|block_mask)\.([a-z_]+)\b[ ,)]", sources))
    assert len(kernels) == 8
    assert [name for name in kernels if not re.search(gpu_check.KERNELS, name)] == []


def test_no_stage_passes_on_the_emulator_unless_it_is_rehearsed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "EMULATED", True)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path), "smoke"])
    with pytest.raises(SystemExit):
        gpu_check.main()
    assert "no NVIDIA or AMD driver" in capsys.readouterr().err


def test_a_stage_that_fails_or_hangs_keeps_its_log_and_stops_no_other(
    tmp_path, monkeypatch, capsys
):
    scripts = {
        "fails": "echo one; exit 3",
        "hangs": "echo two; exec sleep 60",
        "works": "echo three",
    }
    stages = {name: [["sh", "-c", script]] for name, script in scripts.items()}
    monkeypatch.setattr(gpu_check, "stages", lambda *_: stages)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path), "--seconds", "2"])
    assert gpu_check.main() == 1
    outcomes = [line.partition(",")[0] for line in capsys.readouterr().out.splitlines()]
    assert outcomes == ["fails: exit status 3", "hangs: out of time", "works: passed"]
    logs = [(tmp_path / f"{name}.log").read_text().splitlines()[-1] for name in scripts]
    assert logs == ["one", "two", "three"]
