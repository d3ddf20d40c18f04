from dataclasses import replace

import numpy as np
import pytest
from optional import require, require_program

from anyattn._backends.dispatch import backend_for
from anyattn._problem.cases import FLEX_ATTENTION, PYTORCH
from anyattn.workbench._bench.contenders import own_libraries
from anyattn.workbench._bench.oracle import exact_result, relative_error
from anyattn.workbench._bench.peers import load_peers
from anyattn.workbench._bench.race import race
from anyattn.workbench._bench.suites import SUITES
from anyattn.workbench._bench.variants import make_workload

pytestmark = pytest.mark.usefixtures("single_call_turns")

OURS, OURS_PLAIN, _ = own_libraries(backend_for(None))
CASES = {case.name: case for case in SUITES["variants"].cases}
FLEX_CASES = [name for name, case in CASES.items() if FLEX_ATTENTION in case.rivals]


def small(name):
    case = CASES[name]
    sizes = {"queries": min(case.queries, 320), "keys": 320, "head_size": 16, "value_size": 16}
    return make_workload(replace(case, **sizes))


@pytest.fixture
def torch():
    torch = require("torch")
    threads = torch.get_num_threads()
    yield torch
    torch.set_num_threads(threads)


def forms_without_fault(workload, libraries):
    outcomes = race(workload, libraries, threads=1, rounds=1)
    assert [it for it in outcomes if it.fault] == []
    return [it.form for it in outcomes]


@pytest.mark.parametrize("name", CASES)
def test_our_forms_pass_the_check(name):
    forms = forms_without_fault(small(name), [OURS, OURS_PLAIN])
    assert len(forms) == 1 + bool(small(name).plain)


def test_packed_lengths_are_mixed_and_only_their_own_scores_count():
    workload = make_workload(CASES["varlen"])
    lengths = np.diff(workload.options["cu_seqlens_q"])
    assert lengths.sum() == 4096 and lengths.max() > 10 * lengths.min() > 0
    assert workload.flops_and_bytes() == (4 * 8 * 64 * (lengths**2).sum(), 4 * workload.q.nbytes)


def test_only_the_chosen_keys_count():
    workload = make_workload(replace(CASES["chosen-keys"], keys=4096, head_size=2, value_size=2))
    ours, every_key = workload.flops_and_bytes(), workload.plain.flops_and_bytes()
    assert 2 * ours[0] == every_key[0] and ours[1] < 0.7 * every_key[1]


def test_there_are_eight_uneven_documents_and_only_their_own_scores_count():
    workload = small("documents")
    lengths = np.bincount(workload.document_ids)
    assert len(lengths) == 8 and lengths.max() > 2 * lengths.min()
    assert workload.flops_and_bytes()[0] == 4 * 8 * 16 * (lengths * (lengths + 1) // 2).sum()


@pytest.mark.parametrize("keys", [31, 32, 33])
def test_pages_hold_the_plain_cache(keys):
    workload = make_workload(replace(CASES["llama-decode-paged"], batch=2, keys=keys))
    assert relative_error(exact_result(workload), exact_result(workload.plain)) < 1e-14


def test_pages_are_small_and_shuffled():
    workload = small("llama-decode-paged")
    assert workload.k.shape == (20, 16, 8, 16)
    assert (np.diff(workload.options["block_table"]) == 1).mean() < 0.25


def test_a_shared_prefix_is_set_beside_copies_of_it():
    workload = small("shared-prefix")
    shared, copies = (np.unique(it.options["block_table"]) for it in (workload, workload.plain))
    assert (len(shared), len(copies)) == (16 + 16 * 4, 16 * 20)
    assert workload.flops_and_bytes()[1] == 2 * (workload.q.nbytes + 80 * workload.k[0].nbytes)
    np.testing.assert_array_equal(workload.call()(), workload.plain.call()())


def test_an_int8_cache_counts_its_own_bytes():
    workload = small("llama-decode-int8")
    assert workload.options["k_scale"].shape == (1, 8, 320, 1)
    assert workload.flops_and_bytes()[1] < workload.plain.flops_and_bytes()[1] / 2


@pytest.mark.parametrize("name", ["varlen", "varlen-causal"])
def test_the_pytorch_loop_computes_our_problem(torch, name):
    assert len(forms_without_fault(small(name), load_peers([PYTORCH])[0])) == 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", FLEX_CASES)
def test_flex_attention_is_given_our_problem(torch, name, monkeypatch):
    flex = require("anyattn.workbench._bench.peers.flex_attention")
    # Unfused, since each compilation takes many seconds.
    monkeypatch.setattr(flex, "_compile", lambda function: function)
    monkeypatch.setattr(flex, "BLOCK_SIZES", (64,))
    monkeypatch.setattr(flex, "check_available", lambda: None)
    assert len(forms_without_fault(small(name), load_peers([FLEX_ATTENTION])[0])) == 1


def test_compiled_flex_attention(torch, monkeypatch):
    require_program("g++")
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("PyTorch compiles FlexAttention for x86 with AVX2 only")
    monkeypatch.setattr(
        require("anyattn.workbench._bench.peers.flex_attention"), "BLOCK_SIZES", (64,)
    )
    forms = forms_without_fault(small("documents"), load_peers([FLEX_ATTENTION])[0])
    assert forms == ["compiled, blocks of 64"]


def test_flex_attention_is_left_out_without_a_compiler(torch, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    peers, missing = load_peers([FLEX_ATTENTION, PYTORCH])
    assert [peer.name for peer in peers] == [PYTORCH]
    assert "needs a C++ compiler" in missing[FLEX_ATTENTION]
