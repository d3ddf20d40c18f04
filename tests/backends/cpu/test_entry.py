"""The native entry: it agrees with Python's validation, and a warm call does without that."""

import sys

import numpy as np
import pytest
from optional import require
from support import assert_matches_reference, normal, random_mask, random_qkv
from targets import run_no_kernel

import anyattn
from anyattn._backends.cpu import entry
from anyattn._call import inference
from anyattn._call.parsing import parsed
from anyattn._call.preparing import prepare_call
from anyattn._problem.options import Arguments


def draw_call(rng):
    """Dense, packed or paged, and valid until some lengths or values are nudged."""
    kind = rng.choice(["dense", "packed", "paged", "packed and paged"])
    batch, kv_heads, group, queries, keys = rng.integers([0, 1, 1, 0, 0], 4)
    heads, layout = kv_heads * group, "bshd" if "packed" in kind else rng.choice(["bhsd", "bshd"])
    q = (batch, heads, queries, 2) if layout == "bhsd" else (batch, queries, heads, 2)
    k = (batch, kv_heads, keys, 2) if layout == "bhsd" else (batch, keys, kv_heads, 2)
    integers = {}
    if "packed" in kind:
        q, integers["cu_seqlens_q"] = (batch * queries, heads, 2), np.arange(batch + 1) * queries
    if kind == "packed":
        k, integers["cu_seqlens_k"] = (batch * keys, kv_heads, 2), np.arange(batch + 1) * keys
    if "paged" in kind:
        k, integers["block_table"] = (3, 2, kv_heads, 2), rng.integers(0, 3, (batch, 2))
    for name, most in (("kv_lengths", keys), ("q_lengths", queries), ("q_offset", 3)):
        if rng.random() < 0.3 or (name == "kv_lengths" and "paged" in kind):
            integers[name] = rng.integers(0, most + 1, batch if rng.random() < 0.8 else ())
    scores = (batch, heads, queries, keys)
    if rng.random() < 0.3:
        lists = [n if rng.random() < 0.7 else 1 for n in (batch, kv_heads, queries, 2)]
        integers["kv_indices"] = rng.integers(-1, keys, lists[rng.integers(3) :])
    optional = {"mask": scores, "bias": scores[2:], "sinks": (heads,), "alibi_slopes": scores[:2]}
    optional |= {"q_scale": (*q[:-1], 1), "k_scale": (*k[1:-1], 1), "out": q}
    optional["v_scale"] = (*(n if rng.random() < 0.3 else 1 for n in k[:-1]), 2)
    shapes = {"q": q, "k": k, "v": k} | {n: s for n, s in optional.items() if rng.random() < 0.2}
    shapes |= {name: np.shape(values) for name, values in integers.items()}
    for name in rng.choice(list(shapes), rng.integers(0, 3)):
        shape, change = list(shapes[name]), rng.integers(4)
        if change == 0 and name in integers and integers[name].size:
            integers[name] = np.array(integers[name])
            integers[name].flat[rng.integers(integers[name].size)] += rng.choice([-1, 1, 3])
        elif change == 1:
            shape = shape[1:] if rng.random() < 0.5 else [1, *shape]
        elif shape:
            shape[rng.integers(len(shape))] = rng.integers(0, 5)
        shapes[name] = tuple(shape)
    arrays = {
        name: np.resize(integers[name], shape).astype(rng.choice(["int32", "int64"]))
        if name in integers
        else np.ones(shape, "float32")
        for name, shape in shapes.items()
    }
    return Arguments(**arrays, layout=str(layout), causal=bool(rng.random() < 0.5))


def test_generated_code_accepts_exactly_what_python_does(monkeypatch):
    run_no_kernel(monkeypatch)
    rng, frame, verdicts = np.random.default_rng(0), entry.Frame(), []
    plain, with_slopes = (
        prepare_call(Arguments(*random_qkv(1, 1), alibi_slopes=slopes)).plan.kernels
        for slopes in (None, [1.0])
    )
    for _ in range(6000):
        arguments = draw_call(rng)
        try:
            prepare_call(arguments)
        except anyattn.InputError as error:
            refusal = error
        else:
            refusal = None
        accepted = type(frame.read_parsed(parsed(arguments))[0]) is bytes
        if accepted:
            kernels = plain if arguments.alibi_slopes is None else with_slopes
            launch = (2, None, None)
            accepted = frame.schedule(frame.launch(kernels.address, *launch), kernels, *launch) >= 0
        shapes = {
            n: getattr(v, "shape", v) for n, v in arguments._asdict().items() if v is not None
        }
        if accepted and not frame["batch"] and "must lie from" in str(refusal):
            continue  # One length for no sequences is never read.
        assert accepted == (refusal is None), (refusal, shapes)
        verdicts.append(accepted)
    assert 0.25 < np.mean(verdicts) < 0.75


@pytest.fixture
def forbid_validation(monkeypatch):
    return lambda: monkeypatch.setattr(inference, "prepare_call", None)


def options_for(queries, keys, seed):
    return [
        {},
        {"causal": True, "kv_lengths": [keys, 0], "window": (keys // 2, None), "scale": 1 / keys},
        {"softcap": 2.0 + seed, "alibi_slopes": normal(2, seed=seed), "return_lse": True},
        {"mask": random_mask((queries, keys), seed=seed), "q_lengths": queries - 1},
        {"mask_mod": anyattn.masks.sliding_window(seed + 1), "out_dtype": "float16"},
        {"kv_indices": np.arange(-1, keys, seed + 1), "v_scale": normal((2, 1, 8), seed=seed)},
    ]


@pytest.mark.parametrize("number", range(6))
def test_new_shapes_strides_and_values_need_no_validation_in_python(number, forbid_validation):
    for seed, (queries, keys) in enumerate([(2, 9), (3, 700), (40, 41), (2, 33)]):
        q, k, v = random_qkv(queries, 2 * keys, batch=2, heads=2, seed=seed)
        k, v = (x[:, :, ::2] if seed % 2 else x[:, :, :keys] for x in (k, v))
        assert_matches_reference(q, k, v, **options_for(queries, keys, seed)[number])
        forbid_validation()


def test_tensors_pages_and_out_need_none_either(forbid_validation):
    torch = require("torch")
    for keys in (5, 12, 20):
        q, k, v = random_qkv(1, 20, heads=2, seed=keys)
        pages = (torch.from_numpy(x[0]).transpose(0, 1).reshape(5, 4, 2, 8).flip(0) for x in (k, v))
        table, out = torch.arange(5, dtype=torch.int32).flip(0)[None], torch.empty(1, 2, 1, 8)
        anyattn.paged_attention(torch.from_numpy(q), *pages, table, torch.tensor([keys]), out=out)
        exact = anyattn.attention(q, k[:, :, :keys], v[:, :, :keys])
        np.testing.assert_array_equal(out, exact)
        if keys == 12:  # The first call of all may come before tensors can be read in place.
            forbid_validation()


def test_a_warm_structure_still_words_its_errors():
    q, k, v = random_qkv(2, 9, batch=2)
    for _ in range(2):
        anyattn.attention(q, k, v, kv_lengths=np.array([9, 4]))
    with pytest.raises(anyattn.InputError, match="kv_lengths must lie from 0 to 9, got 10"):
        anyattn.attention(q, k, v, kv_lengths=np.array([9, 10]))
    with pytest.raises(anyattn.InputError, match="k and v must have the same length"):
        anyattn.attention(q, k, v[:, :, 1:], kv_lengths=np.array([3, 4]))


def test_a_warm_structure_still_sees_what_a_tensor_means():
    torch = require("torch")
    q, k, v = map(torch.from_numpy, random_qkv(2, 9))
    expected = [anyattn.attention(q, k, v) for _ in range(3)][-1]
    assert torch.equal(anyattn.attention(q, k, v._neg_view()), -expected)
    assert anyattn.attention(q, k.clone().requires_grad_(), v).requires_grad
    freed = torch.cat([v, v])[1:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(anyattn.UnsupportedError, match="no memory of its own"):
        anyattn.attention(q, k, freed)


def test_calls_hold_on_to_nothing():
    torch = require("torch")
    given = (*map(torch.from_numpy, random_qkv(2, 9)), np.array([5]), (1000, 2000), 0.123)

    def counts_after(calls):
        for _ in range(calls):
            anyattn.attention(*given[:3], kv_lengths=given[3], window=given[4], scale=given[5])
        return [*map(sys.getrefcount, given)], sys.getrefcount(False), sys.getallocatedblocks()

    before, after = counts_after(3), counts_after(5000)
    assert before[0] == after[0]
    assert abs(after[1] - before[1]) < 1000 and after[2] - before[2] < 1000


def test_a_large_workspace_is_not_kept():
    k = np.broadcast_to(np.ones(8, "float32"), (700_000, 1, 1, 8))
    assert (anyattn.attention(k, k, k) == 1).all()
    assert all(frame["workspace_size"] <= 1 << 26 for frame in entry.idle_frames)


def test_a_batch_too_large_to_schedule_is_refused_even_if_it_is_empty():
    small, vast = np.ones((2, 1, 1, 1), "float32"), np.empty((2**60, 1, 0, 1), "float32")
    for _ in range(2):  # Cold, and then warm.
        with pytest.raises(anyattn.UnsupportedError, match="batch entries"):
            anyattn.attention(vast, vast, vast)
        anyattn.attention(small, small, small)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_a_result_is_contiguous_whatever_the_strides_of_q(layout):
    torch = require("torch")
    q, k, v = map(torch.from_numpy, random_qkv(3, 3, batch=2, heads=3))
    expected = anyattn.attention(q, k, v, layout=layout)
    for order in [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)] * 3:
        strided = q.permute(order).contiguous().permute(order)
        out = anyattn.attention(strided, k, v, layout=layout)
        assert out.is_contiguous() and torch.equal(out, expected)
