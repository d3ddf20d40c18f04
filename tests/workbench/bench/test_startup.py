import os
import subprocess
import sys

import pytest

from anyattn.workbench._bench import startup


def test_each_round_compiles_into_an_empty_cache_then_reuses_it(monkeypatch):
    used = set()

    def probe(cache, threads, *arguments):
        seconds = 1 if cache in used else 100
        used.add(cache)
        return seconds

    monkeypatch.setattr(startup, "_probe", probe)
    measured = startup.measure_startup(threads=1, rounds=3)
    assert (measured.compiling_seconds, measured.cached_seconds) == (100, 1)
    assert len(used) == 3 and os.environ["ANYATTN_CACHE_DIR"] not in used


def test_a_failing_process_is_reported_by_its_last_line():
    with pytest.raises(startup.ProbeError, match=r"^anyattn.*ANYATTN_NUM_THREADS"):
        startup.measure_startup(threads=-1, rounds=1)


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
