"""The shapes that tract tests its CUDA launcher on, here with random data.

The fixture is not called `backend`, so that the back ends' rules leave none of the cases out.
"""

import itertools
from functools import partial

import pytest
from backend_rules import triton, webgpu
from support import assert_matches_reference, normal, random_mask, random_qkv
from tract_cases import every_case_of_tract

import anyattn


# The emulated GPU runs these cases through the CUDA export.
@pytest.fixture(params=["webgpu"] if triton.EMULATED else ["triton", "webgpu"])
def check(request, monkeypatch):
    if request.param == "webgpu":
        webgpu.require_adapter()
    else:
        request.getfixturevalue("gpu")
        monkeypatch.setattr(anyattn, "attention", triton.on_device(anyattn.attention))
    return partial(assert_matches_reference, backend=request.param, return_lse=True)


@every_case_of_tract
def test_the_cases_of_tracts_launcher(check, batch, heads, kv_heads, past, queries, size, hiding):
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "head_size": size}
    q, k, v = random_qkv(queries, past + queries, **sizes, dtype="float16")
    mask = normal((1, 1, queries, past + queries), "float16") if hiding == "mask" else None
    check(q, k, v, scale=1.0, causal=hiding == "causal", mask=mask)


@pytest.mark.parametrize("leading", list(itertools.product([1, 2], [1, 4])), ids=str)
def test_float16_masks_broadcast_over_full_and_tail_blocks(check, leading):
    arrays = random_qkv(70, 90, batch=2, heads=4, kv_heads=2, head_size=64, dtype="float16")
    check(*arrays, mask=random_mask((*leading, 70, 90), "float16"))
