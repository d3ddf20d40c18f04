import numpy as np
import pytest

from anyattn import InputError
from anyattn._problem.cases import Case, parse_problem
from anyattn.workbench._bench.choosing import select
from anyattn.workbench._bench.suites import SUITES
from anyattn.workbench._bench.variants import make_workload


def test_a_problem_name_gives_each_size_its_place():
    case = parse_problem("attention_12x3x5x7x11xBF16", heads=6, kv_heads=2)
    workload = make_workload(case)
    q, k, v = workload.q, workload.k, workload.v
    assert (q.shape, k.shape, v.shape) == ((2, 6, 3, 7), (2, 2, 11, 7), (2, 2, 11, 5))
    assert q.dtype.name == k.dtype.name == v.dtype.name == "bfloat16"
    assert all(array.ctypes.data % 64 == 0 for array in (q, k, v))


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("attention_1x8x8x8xf32", {}, "not a problem name"),
        ("attention_1x0x8x8x8xf32", {}, "at least 1"),
        ("attention_1x8x8x8x8xf24", {}, "f32, f16, bf16"),
        ("attention_6x8x8x8x8xf32", {"heads": 4}, "--heads 4"),
        ("attention_6x8x8x8x8xf32", {"kv_heads": 4}, "--kv-heads 4"),
    ],
)
def test_bad_problems(name, flags, cause):
    with pytest.raises(InputError, match=cause):
        parse_problem(name, **flags)


def test_only_visible_scores_are_counted():
    case = Case("g", "n", 1, 2, 1, 4, 4, 8, 16, causal=True, window=(1, 0))
    flops, size = make_workload(case).flops_and_bytes()
    assert flops == 2 * (1 + 2 + 2 + 2) * 2 * (8 + 16)
    assert size == 4 * 4 * (2 * 8 + 8 + 16 + 2 * 16)


def test_a_padded_batch_has_a_dense_mask_of_varied_lengths():
    case = Case("g", "n", 8, 1, 1, 3, 32, 4, 4, shortest_padded=16)
    mask = make_workload(case).options["mask"]
    lengths = mask.sum(axis=3, keepdims=True)
    assert mask.shape == (8, 1, 3, 32) and mask.flags.c_contiguous
    assert (mask == (np.arange(32) < lengths)).all()
    assert 16 <= lengths.min() < lengths.max()


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_cases_have_their_own_names_and_whole_groups(suite):
    assert len({(case.group, case.name) for case in suite.cases}) == len(suite.cases)
    assert all(case.heads % case.kv_heads == 0 for case in suite.cases)


def test_the_published_suites_are_whole():
    sizes = {"llm": 220, "sdxl": 24, "bert": 4, "llama3-405b": 16, "cubek": 5}
    assert {name: len(SUITES[name].cases) for name in sizes} == sizes
    assert "attention_20x4096x64x64x64xf8E4M3FNUZ" in {it.name for it in SUITES["sdxl"].cases}


def test_the_sweep_is_fixed_and_spans_its_ranges():
    cases = SUITES["sweep"].cases
    assert len(cases) == 100 and cases[-1].shape_text == "121,5,5,38,38,40"
    assert {it.heads // it.kv_heads for it in cases} == set(range(1, 9))
    assert {16, 8192} <= {it.keys for it in cases} and {32, 256} <= {it.head_size for it in cases}
    for trait in ("causal", "strided", "score_deviation", "dtype"):
        assert len({getattr(it, trait) for it in cases}) > 1


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 9), (9, 3)])
def test_the_estimate_of_causal_flops_is_exact(queries, keys):
    case = Case("g", "n", 2, 2, 1, queries, keys, 8, 8, causal=True)
    assert case.rough_flops == make_workload(case).flops_and_bytes()[0]


def test_filters_add_up():
    models = SUITES["models"]
    chosen = select(models, ["sparse"], ["bert"])
    assert [case.name for case in chosen.cases] == ["bert", "causal-window", "padded-batch"]
    assert not chosen.fresh_groups
    assert select(models, ["startup"], [])[:2] == ((), ("startup",))
    assert select(models, [], []) == models
