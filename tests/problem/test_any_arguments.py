"""Whatever it is given, a call returns a result or raises one of the two documented errors."""

import inspect
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest
from drawing import seeded
from hypothesis import given
from hypothesis import strategies as st
from support import random_qkv
from targets import run_no_kernel

import anyattn

_NUMBERS = st.sampled_from([-(2**70), -(2**63), -1, 0, 1, 2, 5, 2**31, 2**63, 10**400])
_SCALARS = (
    _NUMBERS
    | st.floats()
    | st.sampled_from([None, True, False, 1j, Fraction(1, 3), b"x", ..., object(), len, float])
    | st.sampled_from(["", "1", "bshd", "float16", "int8", "reference", "\0", "O", "f4,f4"])
    | st.sampled_from([np.float16(1), np.int8(-1), np.uint64(2**63), np.True_, np.str_("bhsd")])
    | st.sampled_from([lambda: 0, lambda *_: None, lambda *_: "text", lambda *given: given[-1]])
    | st.sampled_from([anyattn.Tiles(1, 1), {}, {1}, range(2), slice(2)])
)
_ARRAYS = st.builds(
    np.ones,
    st.lists(st.sampled_from([0, 1, 2, 3, 5, 8]), max_size=5),
    st.sampled_from(
        ["float32", ">f4", "float16", "int64", "uint8", "bool", "complex64", "O", "U1"]
    ),
)
_ITEMS = _SCALARS | _ARRAYS
ANYTHING = _ITEMS | st.lists(_ITEMS, max_size=3) | st.tuples(_ITEMS, _ITEMS)

Q, K, V = random_qkv(3, 5, batch=2, heads=2)
OPTIONS = list(inspect.signature(anyattn.attention).parameters)[3:]
CALLS = {
    "attention": {"q": Q, "k": K, "v": V},
    "explain": {"q": Q, "k": K, "v": V},
    "varlen_attention": {
        "q": Q[0].swapaxes(0, 1),
        "k": K[0].swapaxes(0, 1),
        "v": V[0].swapaxes(0, 1),
        "cu_seqlens_q": [0, 1, 3],
        "cu_seqlens_k": [0, 2, 5],
    },
    "paged_attention": {
        "q": Q,
        "k_pages": K.swapaxes(1, 2),
        "v_pages": V.swapaxes(1, 2),
        "block_table": [[0], [1]],
        "kv_lengths": [5, 2],
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_only_documented_errors(name, monkeypatch):
    # Other tests run the kernels. Here each lucky draw would compile one.
    run_no_kernel(monkeypatch)
    call, valid = getattr(anyattn, name), CALLS[name]
    assert call(**valid) is not None

    @seeded(250)
    @given(st.dictionaries(st.sampled_from([*valid, *OPTIONS]), ANYTHING, min_size=1, max_size=2))
    def check(changes):
        with suppress(anyattn.InputError, anyattn.UnsupportedError):
            call(**valid | changes)

    check()
