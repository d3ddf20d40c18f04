import os
import subprocess
import sys

import pytest
from optional import require

from anyattn._core.dtypes import BFLOAT16, FLOAT16, INT8
from anyattn._problem.cases import Case
from anyattn.workbench._bench.peers import load_peers
from anyattn.workbench._bench.race import race
from anyattn.workbench._bench.workload import make_workload

CASES = [
    Case("g", "plain", 2, 2, 2, 9, 13, 8, 8),
    Case("g", "own-value-size", 1, 2, 2, 9, 13, 8, 16),
    Case("g", "grouped-causal", 2, 4, 2, 20, 20, 8, 8, causal=True),
    Case("g", "chunk", 1, 4, 2, 20, 33, 8, 8, causal=True),
    Case("g", "decode", 2, 4, 2, 1, 33, 8, 8, causal=True),
    Case("g", "few-queries", 2, 4, 2, 3, 33, 8, 8, causal=True),
    Case("g", "float16", 1, 2, 2, 20, 20, 8, 8, FLOAT16),
    Case("g", "bfloat16", 1, 4, 2, 20, 20, 8, 8, BFLOAT16, causal=True),
    Case("g", "window", 1, 2, 2, 20, 20, 8, 8, causal=True, window=(3, 0)),
    Case("g", "padded", 3, 2, 2, 20, 20, 8, 8, shortest_padded=2),
    Case("g", "strided", 2, 4, 2, 5, 20, 8, 8, strided=True, score_deviation=8),
]


@pytest.fixture(scope="module")
def peers():
    # Not by their own names: importing the libraries directly would turn telemetry on.
    for module in ("pytorch", "onnx_runtime", "open_vino"):
        require(f"anyattn.workbench._bench.peers.{module}")
    torch = require("torch")
    threads = torch.get_num_threads()
    yield load_peers(CASES[0].rivals)[0]
    torch.set_num_threads(threads)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_form_of_every_peer_computes_our_problem(peers, case, single_call_turns):
    outcomes = race(make_workload(case), peers, threads=1, rounds=1)
    assert [it for it in outcomes if it.fault] == []
    assert {it.library for it in outcomes} == {"PyTorch", "ONNX Runtime", "OpenVINO"}
    if case.name in ("decode", "few-queries"):
        assert len({it.library for it in outcomes if "folded" in it.form}) == 3


def test_pytorch_alone_takes_quantised_inputs(peers, single_call_turns):
    workload = make_workload(Case("g", "int8", 1, 4, 2, 20, 20, 8, 8, INT8, causal=True))
    (outcome,) = race(workload, peers, threads=1, rounds=1)
    assert (outcome.library, outcome.form, outcome.fault) == ("PyTorch", "SDPA, dequantised", None)


def test_peers_get_our_number_of_threads(peers, single_call_turns):
    race(make_workload(CASES[0]), peers[:1], threads=3, rounds=1)
    assert require("torch").get_num_threads() == 3


def test_loading_starts_no_telemetry_and_leaves_home_alone(peers, tmp_path):
    script = """
import os, sys
from anyattn.workbench._bench.peers import onnx_runtime, open_vino
assert not [name for name in sys.modules if "telemetry" in name or ".ovc" in name]
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    environment = {**os.environ, "HOME": str(tmp_path)}
    del environment["ORT_DISABLE_TELEMETRY"]
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert list(tmp_path.iterdir()) == []
