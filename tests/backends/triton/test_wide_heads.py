"""Heads above 256 channels, as in MLA."""

import pytest
from backend_rules.triton import EMULATED, on_device
from optional import require
from support import assert_result, exact_attention, normal

import anyattn

torch = require("torch")
pytestmark = pytest.mark.usefixtures("gpu")
SIZES = [(576, 512, 1), (512, 512, 1), (576, 512, 70), (512, 512, 70), (513, 300, 3), (257, 64, 33)]


@pytest.mark.parametrize(("size", "value_size", "queries"), SIZES[: 1 if EMULATED else None])
def test_values_that_are_a_part_of_the_keys(size, value_size, queries):
    q, k = normal((1, 16, queries, size), "float16"), normal((1, 1, 131, size), "float16", seed=1)
    v, options = k[..., :value_size], {"backend": "triton", "causal": True, "return_lse": True}
    result = on_device(anyattn.attention)(q, k, v, **options)
    assert_result(result, exact_attention(q, k, v, causal=True), q.dtype, options)


@pytest.mark.parametrize(
    ("size", "value_size", "trains", "cause"),
    [
        (577, 64, False, "head sizes above 576"),
        (64, 513, False, "values with head sizes above 512"),
        (257, 64, True, "gradients with head sizes above 256"),
    ],
)
def test_the_limits(size, value_size, trains, cause):
    q, v = (torch.ones(1, 1, 2, n, device="cuda").half() for n in (size, value_size))
    with pytest.raises(anyattn.UnsupportedError, match=f"does not support {cause};"):
        anyattn.attention(q.requires_grad_(trains), q, v)
