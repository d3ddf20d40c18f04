import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from optional import require

from anyattn._backends.dispatch import backend_for
from anyattn._core.dtypes import BFLOAT16, FLOAT16, INT8
from anyattn._problem.cases import Case
from anyattn.workbench._bench.contenders import Contender, Library, own_libraries
from anyattn.workbench._bench.peers import load_peers
from anyattn.workbench._bench.race import race
from anyattn.workbench._bench.suites import SUITES
from anyattn.workbench._bench.variants import make_workload
from anyattn.workbench._bench.workload import Runnable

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
from anyattn.workbench._bench.peers import onnx_runtime_gqa, open_vino_paged
assert not [name for name in sys.modules if "telemetry" in name or ".ovc" in name]
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    environment = {**os.environ, "HOME": str(tmp_path)}
    del environment["ORT_DISABLE_TELEMETRY"]
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert list(tmp_path.iterdir()) == []


SERVING = {case.name: case for case in SUITES["serving"].cases}


def small(name):
    case = SERVING[name]
    sizes = {"batch": min(case.batch, 3), "heads": 16, "kv_heads": min(case.kv_heads, 2)}
    sizes |= {"queries": min(case.queries, 70), "keys": 70, "layers": min(case.layers, 2)}
    narrower = 32 * (case.value_size < case.head_size)
    return make_workload(replace(case, **sizes, head_size=64, value_size=64 - narrower))


@pytest.mark.parametrize(
    "name",
    ["prefill-f32", "decode-float8", "ragged-bf16", "ragged-int8", "tokens-4-f16", "mla-f16"],
)
def test_the_serving_kernels_compute_our_problem(peers, name, single_call_turns):
    libraries = [own_libraries(backend_for(None))[0], *load_peers(SERVING[name].rivals)[0]]
    outcomes = race(small(name), libraries, threads=1, rounds=1)
    assert [it for it in outcomes if it.fault] == []
    expected = {"anyattn", *SERVING[name].rivals} - {"mla" in name and "ONNX Runtime GQA"}
    assert {it.library for it in outcomes} == expected


def test_a_time_is_that_of_one_layer_and_each_has_its_own_cache(monkeypatch):
    workload, caches = small("mla-f16"), []

    def forms(layer, threads):
        assert np.shares_memory(layer.k, layer.v)
        return [Contender("", lambda: Runnable(lambda: caches.append(layer.k) or layer.call()()))]

    monkeypatch.setattr("anyattn.workbench._bench.race.time_turn", lambda call, share: 6.0)
    (outcome,) = race(workload, [Library("ours", "1", forms)], threads=1, rounds=1)
    assert outcome.times == [3.0]
    assert len(caches) == 2 and not np.shares_memory(*caches)


def test_only_the_keys_in_use_count_and_a_latent_counts_once():
    ragged, latent = small("ragged-bf16"), small("mla-f16")
    lengths, (flops, size) = ragged.options["kv_lengths"], ragged.flops_and_bytes()
    assert len(set(lengths)) > 1 and flops == 4 * 16 * 64 * lengths.sum()
    assert (
        abs(size - 2 * ragged.q.nbytes - 2 * 2 * 64 * 2 * lengths.sum())
        < 3 * 2 * ragged.k[0].nbytes
    )
    assert latent.flops_and_bytes()[1] == latent.k.nbytes + 3 * latent.q.nbytes // 2
