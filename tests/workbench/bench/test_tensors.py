from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from optional import require

import anyattn
from anyattn import workbench
from anyattn._backends.dispatch import backend_for
from anyattn._problem.cases import PYTORCH
from anyattn.workbench._bench import timing
from anyattn.workbench._bench.contenders import own_libraries, set_up
from anyattn.workbench._bench.oracle import Check
from anyattn.workbench._bench.peers import load_peers
from anyattn.workbench._bench.race import race
from anyattn.workbench._bench.suites import SUITES
from anyattn.workbench._bench.variants import make_workload
from anyattn.workbench._bench.workload import Workload

torch = require("torch")
tensors = require("anyattn.workbench._bench.tensors")

CASES = {case.name: case for case in SUITES["calls"].cases}

pytestmark = pytest.mark.usefixtures("single_call_turns", "pytorch_threads")

CPU = backend_for(None)
OURS, *_ = own_libraries(CPU)
TRAINING = {case.name: case for case in SUITES["models"].cases if case.group == "train"}


@pytest.fixture(autouse=True)
def few_views(monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)


def test_every_call_is_right_and_has_a_ratio(known_limits):
    run = workbench.bench(suite="calls", rounds=1)
    assert [(row.name, row.status, row.note) for row in run.results] == [
        (name, "ok", "") for name in CASES
    ]
    assert all(row.ratio > 0 for row in run.results)
    assert [row.fastest_peer for row in run.results[:3]] == [
        *["PyTorch SDPA"] * 2,
        "anyattn, plain repeated shapes",
    ]


def test_new_views_never_repeat_and_do_the_work_of_the_repeated_ones():
    def calls_of(workload):
        seen = []
        runnable = tensors.through(lambda *qkv: seen.append(qkv), workload)
        for _ in range(2):
            runnable.before_turn()
            for _ in range(40):  # More than were made ahead.
                runnable.call()
        return seen

    workload = make_workload(CASES["new-shapes"])
    new, repeated = calls_of(workload), calls_of(workload.plain)
    for index, repeated_forms in enumerate((1, 16, 16)):
        assert len({it[index].stride() for it in new}) == 80
        assert len({(it[index].shape, it[index].stride()) for it in repeated}) == repeated_forms
        assert [it[index].shape for it in new] == [it[index].shape for it in repeated]
    check = Check(Workload(*(np.asarray(it) for it in new[-1]), {}))
    assert check.error(workload.function(*new[-1]).numpy()) < check.bound


@pytest.fixture
def pytorch_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("from_graph", [False, True])
def test_a_gpu_gets_ten_calls_and_then_one_wait(from_graph, monkeypatch):
    cuda = Mock()
    cuda.graph.return_value = nullcontext()
    monkeypatch.setattr(tensors, "torch", Mock(cuda=cuda))
    run = tensors.queued(cuda.launch, from_graph)
    assert cuda.launch.call_count == 11 * from_graph
    cuda.reset_mock()
    assert run() is cuda.launch.return_value
    work = ["CUDAGraph().replay"] if from_graph else ["launch"] * 10
    assert [name for name, *_ in cuda.mock_calls] == [*work, "synchronize"]


def small(name):
    return make_workload(replace(TRAINING[name], queries=40, keys=40, head_size=16, value_size=16))


def faults(name, libraries):
    return [it.fault for it in race(small(name), libraries, threads=1, rounds=1)]


@pytest.mark.parametrize(("name", "forms"), [("smollm-train", 3), ("gpt2-dropout", 2)])
def test_every_form_passes_the_check(name, forms):
    assert faults(name, [OURS, *load_peers([PYTORCH])[0]]) == [None] * forms


def test_both_libraries_are_timed_with_dropout_on():
    workload = small("gpt2-dropout")
    plain = set_up(workload.with_options(dropout_p=0.0), CPU, 1).call()[0]
    for library in (OURS, *load_peers([PYTORCH])[0]):
        (contender,) = library.contenders(workload, 1)
        assert 0.2 < (contender.set_up().call()[0] - plain).norm() / plain.norm() < 0.5


@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_a_slightly_wrong_gradient_has_no_time(which, monkeypatch):
    attention = anyattn.attention

    def skewed(*qkv, **options):
        qkv = [tensor.clone() for tensor in qkv]
        if "backend" not in options:
            qkv[which].register_hook(lambda gradient: gradient * 1.0001)
        return attention(*qkv, **options)

    monkeypatch.setattr(anyattn, "attention", skewed)
    (fault,) = faults("smollm-train", [OURS])
    assert fault.startswith("wrong")


def test_seven_products_are_counted():
    assert small("smollm-train").flops_and_bytes()[0] == 7 * 2 * 16 * 9 * (40 * 41 // 2)
