"""Score options and scales: what is refused, and how."""

import numpy as np
import pytest
from support import random_qkv

import anyattn

QKV = random_qkv(3, 5, batch=2, heads=4, kv_heads=2)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


REFUSED = {
    "softcap": [0, 0.0, -1, np.nan, np.inf, "30", True, ones(2)],
    "alibi_slopes": [ones(2), ones(3, 4), ones(4, 2), ones(1, 2, 4), ones(4, dtype="c8"), "steep"],
    "sinks": [ones(2), ones(4, 1), ones(3, 4), ones(4, dtype="c8"), "deep"],
    "bias": [ones(3, 5, dtype=bool), ones(3, 5, dtype="i4"), ones(3, 6), ones(2, 3, 5), "tilt"],
    "q_scale": [ones(8), ones(2, 4, 3, 8), ones(5, 1), ones(1, 2, 4, 3, 1), np.nan, "small"],
    "k_scale": [ones(5), ones(4, 1, 1), ones(3, 1), ones(5, 1, dtype="c8"), np.inf],
    "v_scale": [ones(5, 8), ones(3, 2, 5, 1), ones(0, 1), 1j],
}


@pytest.mark.parametrize(
    ("name", "index"), [(name, n) for name, values in REFUSED.items() for n in range(len(values))]
)
def test_error_names_the_argument_and_leaves_out_alone(name, index):
    out = np.full_like(QKV[0], 7)
    with pytest.raises(anyattn.InputError, match=f"^{name} "):
        anyattn.attention(*QKV, out=out, **{name: REFUSED[name][index]})
    assert (out == 7).all()


@pytest.mark.parametrize("name", ["bias", "q_scale", "k_scale", "v_scale"])
def test_out_may_not_overlap_an_option(name):
    out = np.ones_like(QKV[0])
    with pytest.raises(anyattn.InputError, match=f"^out overlaps {name}"):
        anyattn.attention(*QKV, out=out, **{name: out[:, :1, :1, :1]})
