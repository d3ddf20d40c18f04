"""A few calls that between them use every option, layout and dtype."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from gpu_runs import all_rules, lacks
from ragged import Ragged
from support import assert_result, normal, random_mask, random_stored

import anyattn
from anyattn._core import dtypes

pytestmark = pytest.mark.every_case

HEADS, KV_HEADS, KV_LENGTHS = 4, 2, [70, 45]
Q_LENGTHS = {"decode": [3, 2], "prefill": [21, 10]}
SCALES = "q_scale k_scale v_scale"
POSITIONS = "causal window q_offset q_lengths"
SCORES = "scale softcap alibi_slopes sinks score_mod mask_mod"


class Call(NamedTuple):
    layout: str
    q: str
    k: str
    v: str
    options: str
    mask: str | None = None
    bias: str | None = None
    out_dtype: str | None = None
    head_sizes: tuple = (8, 8)
    kernels: tuple = ("decode", "prefill")
    per_channel: bool = False


CALLS = {
    "plain": Call("bhsd", "float16", "float16", "float16", "causal", head_sizes=(32, 32)),
    "everything": Call(
        "bhsd", "float32", "float32", "float32", f"{POSITIONS} {SCORES} {SCALES} dropout_p",
        mask="bool", bias="float32",
    ),
    "bshd": Call(
        "bshd", "bfloat16", "bfloat16", "bfloat16", "window out tiles",
        mask="bfloat16", bias="float16", head_sizes=(20, 12),
    ),
    "varlen": Call(
        "varlen", "int8", "float8_e5m2", "int32", f"{POSITIONS} {SCORES} {SCALES} dropout_p",
        mask="float32", out_dtype="float32",
    ),
    "paged": Call(
        "paged", "float8_e4m3fn", "int8", "float8_e4m3fnuz", f"causal sinks {SCALES} validate",
        mask="float16", out_dtype="float16", head_sizes=(16, 16),
    ),
    "packed and paged": Call(
        "packed and paged", "int32", "float8_e4m3fn", "int8", f"{POSITIONS} {SCORES} {SCALES}",
        bias="float64",
    ),
    "float8 with no mask": Call(
        "bhsd", "float8_e4m3fnuz", "int32", "float8_e5m2", SCALES, out_dtype="bfloat16",
        kernels=("prefill",),
    ),
    "odd head sizes": Call(
        "bhsd", "float8_e5m2", "float8_e4m3fnuz", "float8_e4m3fn", SCALES,
        mask="float64", bias="bfloat16", head_sizes=(5, 33), kernels=("decode",),
    ),
    "listed keys": Call(
        "bhsd", "float32", "int8", "float32",
        f"kv_indices {POSITIONS} {SCORES} {SCALES} dropout_p", mask="bool", bias="float32",
        kernels=("decode",),
    ),
    "listed keys in pages": Call(
        "packed and paged", "float16", "float16", "float16", "kv_indices causal",
        kernels=("decode",),
    ),
    "scales for each channel": Call(
        "paged", "float32", "int8", "float8_e4m3fn", f"causal {SCALES}", head_sizes=(20, 12),
        per_channel=True,
    ),
}  # fmt: skip
every_call = pytest.mark.parametrize(
    ("name", "kernel"), [(name, kernel) for name, call in CALLS.items() for kernel in call.kernels]
)
ALWAYS = {"kv_lengths", "layout", "return_lse", "backend"}
WITHOUT_MEANING = {"out", "out_dtype", "return_lse", "tiles", "validate"}


@pytest.fixture(params=["reference", *all_rules()])
def backend(request):
    return request.param


def batch_of(call, kernel):
    q_lengths = Q_LENGTHS[kernel]
    batch, queries, keys = len(q_lengths), max(q_lengths), max(KV_LENGTHS)
    if call.layout not in ("varlen", "packed and paged"):
        q_lengths = [queries] * batch
    size, value_size = call.head_sizes
    shapes = {
        "q": (batch, HEADS, queries, size),
        "k": (batch, KV_HEADS, keys, size),
        "v": (batch, KV_HEADS, keys, value_size),
    }
    arrays, scales = [], {}
    for seed, (name, shape) in enumerate(shapes.items()):
        stored = normal(shape, getattr(call, name), seed)
        if f"{name}_scale" in call.options:
            grain = (HEADS, 1, 1) if name == "q" else (*shape[:3], 1)
            grain = (KV_HEADS, 1, shape[3]) if call.per_channel and name != "q" else grain
            stored, scales[f"{name}_scale"] = random_stored(shape, stored.dtype.name, grain, seed)
        arrays.append(stored)
    relative = anyattn.table(normal((HEADS, 9)))
    values = scales | {
        "causal": True,
        "window": (30, 2),
        "q_offset": [40, 24],
        "q_lengths": [length * 3 // 4 for length in q_lengths],
        "kv_indices": np.random.default_rng(0).integers(-1, keys, (batch, KV_HEADS, queries, 40)),
        "scale": 0.45,
        "softcap": 2.5,
        "alibi_slopes": np.abs(normal((batch, HEADS))) / 20,
        "sinks": normal(HEADS) + 1,
        "score_mod": lambda s, b, h, i, j, *, q_pos: (
            s * 0.75 + relative[h, (i - j + b + q_pos) % 9]
        ),
        "mask_mod": lambda b, h, i, j, *, q_pos: (i + 2 * j + 3 * h + b + q_pos) % 5 != 0,
        "dropout_p": 0.25,
        "out": np.full((batch, queries, HEADS, value_size), np.nan, call.out_dtype or "bfloat16"),
        "tiles": anyattn.Tiles(block_kv=32),
        "validate": False,
    }
    options = {name: values[name] for name in call.options.split()} | {"return_lse": True}
    if "dropout_p" in options:
        options["seed"] = 2**63 + 5
    if call.mask:
        options["mask"] = random_mask((batch, 1, queries, keys), call.mask)
    if call.bias:
        options["bias"] = random_mask((HEADS, queries, keys), call.bias, 0.1, seed=1)
    if call.out_dtype:
        options["out_dtype"] = call.out_dtype
    return Ragged(*arrays, q_lengths, KV_LENGTHS, options)


def without(batch, *names):
    return replace(batch, options={it: x for it, x in batch.options.items() if it not in names})


@every_call
def test_calls(backend, name, kernel):
    call = CALLS[name]
    batch = batch_of(call, kernel).using(backend=backend)
    if "kv_indices" in call.options and lacks(backend, "kv_indices"):
        with pytest.raises(pytest.xfail.Exception, match="lacks kv_indices"):
            anyattn.attention(batch.q, batch.q, batch.q, kv_indices=[0], backend=backend)
        return
    batch = without(batch, *(it for it in batch.options if lacks(backend, it.removesuffix("_p"))))
    if call.per_channel and lacks(backend, "a per-channel k_scale"):
        with pytest.raises(pytest.xfail.Exception, match="lacks a per-channel k_scale"):
            batch.check_paged(16)
    elif call.layout == "varlen":
        batch.check_varlen()
    elif "paged" in call.layout:
        batch.check_paged(16, packed_q=call.layout != "paged")
    else:
        placed = (lambda x: x.swapaxes(1, 2)) if call.layout == "bshd" else np.asarray
        arrays = map(placed, (batch.q, batch.k, batch.v))
        options = batch.options | {"kv_lengths": np.array(KV_LENGTHS), "layout": call.layout}
        result, (out, lse) = anyattn.attention(*arrays, **options), batch.exact()
        assert_result(result, (placed(out), lse), batch.q.dtype, options)
        assert options.get("out", result[0]) is result[0]


@every_call
def test_a_back_end_that_ignored_an_option_would_fail(name, kernel):
    batch = batch_of(CALLS[name], kernel)
    out, _ = batch.exact()
    for option in batch.options.keys() - WITHOUT_MEANING:
        other, _ = (batch.using(seed=0) if option == "seed" else without(batch, option)).exact()
        assert np.linalg.norm(other - out) > 0.03 * np.linalg.norm(out), option


@pytest.mark.parametrize("kernel", Q_LENGTHS)
def test_every_option_of_the_package_is_in_a_call(kernel):
    calls = (call for call in CALLS.values() if kernel in call.kernels)
    used = {name for call in calls for name in batch_of(call, kernel).options}
    if kernel == "prefill":  # One kernel attends listed keys, for any number of queries.
        used.add("kv_indices")
    assert used | ALWAYS == set(anyattn.attention.__kwdefaults__)


def test_every_dtype_of_the_package_is_in_a_call_in_every_role():
    floating = {dtype.name for dtype in dtypes.FLOATING}
    # Only a float64 q gives float64 sums, and no slow back end takes one.
    assert all(lacks(backend, "float64") for backend in all_rules())
    narrow = floating - {"float64"}
    tensors = narrow | {dtype.name for dtype in dtypes.QUANTISED}
    roles = dict.fromkeys("qkv", tensors)
    roles |= {"mask": floating | {"bool"}, "bias": floating, "out_dtype": narrow}
    assert {it: {getattr(call, it) for call in CALLS.values()} - {None} for it in roles} == roles
