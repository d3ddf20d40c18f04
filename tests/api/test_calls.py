import inspect
import subprocess
import sys
import types
import weakref

import numpy as np
import pytest
from support import random_qkv

import anyattn
from anyattn._api import calls
from anyattn._backends.dispatch import BACKENDS
from anyattn._problem.options import DEFAULTS, Arguments, Kind, names_of

QKV = random_qkv(4, 9)

KEYWORDS = [
    "scale", "causal", "window", "q_offset", "mask", "kv_lengths", "q_lengths", "kv_indices",
    "mask_mod", "softcap", "alibi_slopes", "bias", "score_mod", "sinks", "q_scale", "k_scale",
    "v_scale", "dropout_p", "seed", "layout", "out", "out_dtype", "return_lse", "backend", "tiles",
    "validate",
]  # fmt: skip


def test_public_names_are_exactly_all():
    public = [
        name
        for name, value in vars(anyattn).items()
        if not name.startswith("_") and not isinstance(value, types.ModuleType)
    ]
    assert sorted([*public, "masks"]) == sorted(anyattn.__all__)


def test_no_framework_is_imported_by_the_package_or_by_a_numpy_call():
    script = (
        "import sys, numpy, anyattn\n"
        "x = numpy.ones((4, 8), 'float32')\n"
        "anyattn.attention(x, x, x)\n"
        "print(*sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    frameworks = {"torch", "jax", "triton", "transformers", "onnxruntime", "openvino"}
    assert not frameworks & set(result.stdout.split())


def test_errors_are_caught_as_their_standard_kinds():
    assert issubclass(anyattn.InputError, ValueError)
    assert issubclass(anyattn.UnsupportedError, NotImplementedError)


def test_options_are_keyword_only():
    parameters = inspect.signature(anyattn.attention).parameters.values()
    assert [p.name for p in parameters if p.kind is p.KEYWORD_ONLY] == KEYWORDS


def test_other_calls_have_the_keywords_and_defaults_of_attention():
    defaults = anyattn.attention.__kwdefaults__
    assert defaults | dict.fromkeys(names_of(Kind.OFFSETS, Kind.PAGE_TABLE)) == DEFAULTS
    assert {*calls.Options.__annotations__, "return_lse"} == set(defaults)
    for call in (anyattn.varlen_attention, anyattn.paged_attention, anyattn.explain):
        assert set(inspect.signature(call).parameters) >= defaults.keys() - {"layout"}
    with pytest.raises(TypeError, match="is_causal"):
        anyattn.explain(*QKV, is_causal=True)


def test_each_keyword_reaches_its_own_row_of_the_option_table(monkeypatch):
    monkeypatch.setattr(calls, "attend", lambda arguments: Arguments(*arguments)._asdict())
    names = {name: name for name in ("q", "k", "v", *anyattn.attention.__kwdefaults__)}
    assert anyattn.attention(**names) == DEFAULTS | names


def test_dropout_on_numpy_arrays_follows_their_global_generator():
    def dropped(seed):
        np.random.seed(seed)
        return anyattn.attention(*QKV, dropout_p=0.5)

    np.testing.assert_array_equal(dropped(1), dropped(1))
    assert not np.array_equal(dropped(1), dropped(2))


@pytest.mark.parametrize("zero", [0, 0.0, np.float32(0)])
def test_no_dropout_is_accepted_with_any_seed(zero):
    out = anyattn.attention(*QKV, dropout_p=zero, seed=7)
    np.testing.assert_array_equal(out, anyattn.attention(*QKV))


def test_a_refused_call_leaves_out_as_it_was():
    out = np.full_like(QKV[0], 7)
    with pytest.raises(anyattn.InputError):
        anyattn.attention(*QKV, out=out, kv_lengths=10)
    assert (out == 7).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_array_is_kept_after_a_call(backend):
    arrays = [*random_qkv(4, 9), np.ones((4, 9), bool)]
    arrays += anyattn.attention(*arrays[:3], mask=arrays[3], return_lse=True, backend=backend)
    references = [weakref.ref(x) for x in arrays]
    arrays.clear()
    assert [reference() for reference in references] == [None] * 6


@pytest.mark.parametrize("backend", BACKENDS)
def test_explain_describes_a_call_without_running_it(backend):
    out = np.full_like(QKV[0], 7)
    plan = anyattn.explain(*QKV, mask=np.ones(9, bool), out=out, backend=backend)
    assert isinstance(plan, anyattn.Explanation)
    assert set(plan.vector_widths) == {"q", "k", "v", "mask", "out"}
    assert plan.skipped == 0
    assert (out == 7).all()


def test_explain_counts_the_blocks_that_are_skipped():
    arrays = random_qkv(2048, 2048)
    assert anyattn.explain(*arrays).skipped == 0
    assert 0.3 < anyattn.explain(*arrays, causal=True).skipped < 0.5
    assert anyattn.explain(*arrays, mask=np.arange(2048) < 512).skipped == pytest.approx(0.75)
    assert anyattn.explain(*arrays, kv_lengths=0).skipped == 1


def test_an_explanation_as_text():
    plan = anyattn.Explanation(
        backend="cpu",
        kernel="prefill",
        target="avx2",
        threads=2,
        tiles=anyattn.Tiles(96, 64),
        vector_widths={"q": 8, "mask": 1},
        skipped=0.4567,
        details={"strip": "24 rows"},
    )
    assert str(plan).splitlines() == [
        "backend         cpu",
        "kernel          prefill",
        "target          avx2",
        "threads         2",
        "tiles           block_q 96, block_kv 64",
        "strip           24 rows",
        "vector widths   q 8, mask 1",
        "blocks skipped  45.7%",
    ]


def test_explain_draws_no_seed():
    np.random.seed(0)
    anyattn.explain(*random_qkv(4, 5), dropout_p=0.5)
    assert np.random.random() == np.random.RandomState(0).random()


def test_the_integrations_need_no_import_of_their_own():
    script = "import anyattn; assert callable(anyattn.integrations.transformers.register)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
