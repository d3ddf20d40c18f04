"""Captured values are read on every call, and never select a kernel."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ragged import Ragged
from support import assert_matches_reference, normal, random_qkv

import anyattn
from anyattn._jit import cache, compiler

KEYS = 600


@pytest.fixture
def qkv(queries):
    return random_qkv(queries, KEYS, heads=2)


@pytest.fixture
def compiled(monkeypatch):
    """The programs compiled so far, with the disk cache out of the way."""
    programs, object_code = [], compiler.object_code

    def counting(program, target):
        programs.append(program)
        return object_code(program, target)

    monkeypatch.setattr(compiler, "object_code", counting)
    monkeypatch.setattr(cache, "read", lambda key: None)
    return programs


def assert_one_kernel_serves(calls, compiled):
    first, *others = calls
    first()
    compiled.clear()
    for call in others:
        call()
    assert compiled == []


def checking(*arrays, **options):
    return lambda: assert_matches_reference(*arrays, **options)


def test_a_new_structure_is_compiled(qkv, compiled):
    assert_matches_reference(*qkv, score_mod=lambda s, b, h, i, j: abs(abs(s) - j % 3) - s)
    assert compiled


def test_new_numbers(qkv, compiled):
    """Among them 0, 1, powers of two and equal pairs, which invite special cases."""

    def options(period, width, gain, floor):
        return {
            "mask_mod": lambda b, h, i, j: (i + j) % period < width,
            "score_mod": lambda s, b, h, i, j: np.maximum(s * gain, floor) + j // period % 2,
        }

    numbers = [
        (7, 3, 0.5, -0.25),
        (1, 1, 1.0, 1.0),
        (256, 0, 0.0, -0.0),
        (-5, -1, -1.0, -np.inf),
        (2**40, 2**33, 2.0, 0.0),
        (np.int32(300), np.array(7), np.float32(0.5), np.array(-1.0)),
    ]
    assert_one_kernel_serves([checking(*qkv, **options(*x)) for x in numbers], compiled)


def test_new_tables_of_other_sizes(qkv, compiled):
    def options(size):
        values = anyattn.table(normal((2, size), seed=size))
        return {"score_mod": lambda s, b, h, i, j: s + values[h, (i + j) % size]}

    assert_one_kernel_serves([checking(*qkv, **options(n)) for n in (9, 1, 1000, 64)], compiled)


def test_new_values_of_the_built_in_options(qkv, queries, compiled):
    def options(seed):
        return {
            "softcap": 1.0 + seed,
            "alibi_slopes": normal(2, seed=seed) / 100,
            "sinks": normal(2, seed=seed),
            "bias": normal((queries, KEYS), seed=seed),
            **dict.fromkeys(["q_scale", "k_scale", "v_scale"], 1 / (1 + seed)),
        }

    assert_one_kernel_serves([checking(*qkv, **options(seed)) for seed in range(3)], compiled)


def test_new_lengths_and_page_sizes(queries, compiled):
    def call(keys, page_size):
        batch = Ragged.random([queries] * len(keys), keys, kv_heads=2)
        return lambda: (batch.check_paged(page_size), batch.check_varlen())

    calls = [call([600, 3], 16), call([5], 1), call([0, 70, 1100], 7), call([64, 64], 256)]
    assert_one_kernel_serves(calls, compiled)


def test_one_function_whose_captured_values_change(backend, qkv):
    """The first call hides whole blocks, which the later ones need."""
    documents, state = np.arange(KEYS) // 100, {"shift": 0}
    document = anyattn.table(documents)

    def mask_mod(b, h, i, j):
        return document[i] + state["shift"] == document[j]

    before = assert_matches_reference(*qkv, mask_mod=mask_mod, backend=backend)
    state["shift"] = 3
    shifted = assert_matches_reference(*qkv, mask_mod=mask_mod, backend=backend)
    documents[577] = 3
    edited = assert_matches_reference(*qkv, mask_mod=mask_mod, backend=backend)
    assert (before != shifted).any()
    assert (shifted != edited).any()


@pytest.mark.parametrize("operation", [np.add, np.subtract])
def test_one_lambda_with_another_captured_function(backend, qkv, operation):
    options = {"score_mod": lambda s, b, h, i, j: operation(s, j % 2), "backend": backend}
    assert_matches_reference(*qkv, **options)


def test_threads_keep_their_own_values(qkv):
    def call(limit):
        return anyattn.attention(*qkv, mask_mod=lambda b, h, i, j: j < limit)

    limits = range(1, KEYS, 7)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(call, limits))
    np.testing.assert_array_equal(together, [call(limit) for limit in limits])


def test_no_table_is_kept_after_a_call(backend, qkv):
    arrays = [np.arange(KEYS) % 2]
    reference = weakref.ref(arrays[0])
    options = {"mask_mod": lambda b, h, i, j: anyattn.table(arrays[0])[j] > 0, "backend": backend}
    anyattn.attention(*qkv, **options)
    arrays.clear()
    assert reference() is None
