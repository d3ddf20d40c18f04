from dataclasses import replace

import pytest
from optional import require

import anyattn
from anyattn._problem.cases import PYTORCH
from anyattn.workbench._bench.contenders import own_libraries, set_up
from anyattn.workbench._bench.peers import load_peers
from anyattn.workbench._bench.race import race
from anyattn.workbench._bench.suites import SUITES
from anyattn.workbench._bench.workload import make_workload

torch = require("torch")

pytestmark = pytest.mark.usefixtures("single_call_turns", "pytorch_threads")

OURS, OURS_PLAIN, _ = own_libraries("cpu")
CASES = {case.name: case for case in SUITES["models"].cases if case.group == "train"}


@pytest.fixture
def pytorch_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def small(name):
    return make_workload(replace(CASES[name], queries=40, keys=40, head_size=16, value_size=16))


def faults(name, libraries):
    return [it.fault for it in race(small(name), libraries, threads=1, rounds=1)]


@pytest.mark.parametrize(("name", "forms"), [("smollm-train", 3), ("gpt2-dropout", 2)])
def test_every_form_passes_the_check(name, forms):
    assert faults(name, [OURS, *load_peers([PYTORCH])[0]]) == [None] * forms


def test_both_libraries_are_timed_with_dropout_on():
    workload = small("gpt2-dropout")
    plain = set_up(workload.with_options(dropout_p=0.0), "cpu", 1).call()[0]
    for library in (OURS, *load_peers([PYTORCH])[0]):
        (contender,) = library.contenders(workload, 1)
        assert 0.2 < (contender.set_up().call()[0] - plain).norm() / plain.norm() < 0.5


@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_a_slightly_wrong_gradient_has_no_time(which, monkeypatch):
    attention = anyattn.attention

    def skewed(*tensors, **options):
        tensors = [tensor.clone() for tensor in tensors]
        if "backend" not in options:
            tensors[which].register_hook(lambda gradient: gradient * 1.0001)
        return attention(*tensors, **options)

    monkeypatch.setattr(anyattn, "attention", skewed)
    (fault,) = faults("smollm-train", [OURS])
    assert fault.startswith("wrong")


def test_seven_products_are_counted():
    assert small("smollm-train").flops_and_bytes()[0] == 7 * 2 * 16 * 9 * (40 * 41 // 2)
