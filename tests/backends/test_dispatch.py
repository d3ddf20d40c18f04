from dataclasses import replace

import numpy as np
import pytest
from support import random_qkv

import anyattn
from anyattn._api import prepare
from anyattn._backends import dispatch
from anyattn._problem.options import COMPUTED_WITH, OPTIONS, Kind

QKV = random_qkv(4, 9)


def test_host_arrays_go_to_the_cpu_back_end():
    assert anyattn.explain(*QKV).backend == "cpu"


@pytest.mark.parametrize("backend", dispatch.BACKENDS)
def test_a_named_back_end_is_used(backend):
    assert anyattn.explain(*QKV, backend=backend).backend == backend


@pytest.mark.parametrize("sizes", [{"head_size": 1025}, {"value_size": 1025}], ids=str)
def test_a_missing_feature_names_the_back_ends_that_have_it(sizes):
    message = r'^the "cpu" back end does not support .*1024.*; back ends that do: reference$'
    with pytest.raises(anyattn.UnsupportedError, match=message):
        anyattn.attention(*random_qkv(4, 9, **sizes))


@pytest.mark.parametrize("axis", ["queries", "keys"])
def test_lengths_beyond_the_cpu_limit(axis):
    short, long = np.zeros((1, 8), np.float32), np.broadcast_to(np.float32(0), (2**30 + 1, 8))
    q, k = (long, short) if axis == "queries" else (short, long)
    with pytest.raises(anyattn.UnsupportedError, match=r'^the "cpu" back end does not support'):
        prepare(q, k, k)


def test_calls_that_differ_only_in_data_share_a_plan():
    first = prepare(*QKV, kv_lengths=3, q_offset=1)
    assert prepare(*random_qkv(4, 9, seed=1), kv_lengths=8, q_offset=[2]).plan is first.plan


def test_functions_that_differ_only_in_captured_values_share_a_plan():
    first, second = (prepare(*QKV, mask_mod=lambda b, h, i, j, n=n: j < n) for n in (3, 5))
    assert first.plan is second.plan


@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"scale": 2}, {"tiles": anyattn.Tiles(8)}, {"backend": "reference"}],
    ids=str,
)
def test_other_options_get_another_plan(options):
    assert prepare(*QKV, **options).plan is not prepare(*QKV).plan


SAMPLES = {
    Kind.SCORES: np.zeros((4, 9), np.float32),
    Kind.SCALE: 2.0,
    Kind.PER_HEAD: np.ones(QKV[0].shape[1], np.float32),
    Kind.PER_BATCH: 4,
    Kind.INDICES: np.arange(3),
    Kind.NUMBER: 0.5,
    Kind.FLAG: True,
}
# The native entry reads an absent scale as its default, which every kernel implements.
REFUSABLE = [it for it in COMPUTED_WITH if OPTIONS[it].kind in SAMPLES and it != "scale"]


@pytest.mark.parametrize("name", REFUSABLE)
def test_an_option_that_a_back_end_does_not_list_is_refused_even_when_warm(name, monkeypatch):
    cpu = dispatch.BACKENDS["cpu"]
    monkeypatch.setitem(dispatch.BACKENDS, "cpu", replace(cpu, options=cpu.options - {name}))
    dispatch.forget_plans()
    anyattn.attention(*QKV, backend="cpu")
    with pytest.raises(anyattn.UnsupportedError, match=f"does not support {name}; "):
        anyattn.attention(*QKV, backend="cpu", **{name: SAMPLES[OPTIONS[name].kind]})


@pytest.mark.parametrize("backend", dispatch.BACKENDS.values(), ids=dispatch.BACKENDS)
def test_a_back_end_lists_only_options_of_the_table(backend):
    assert backend.options <= set(COMPUTED_WITH)
