"""What the kernels touch, what they leave alone, and how much they need."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import shared_functions
from backends.cpu.pages import PAGE, forbid, guard_what_anyattn_allocates, guarded
from backends.cpu.widths import OTHER_X86
from processes import linux_only, posix_only, run_isolated
from support import (
    assert_accurate,
    assert_matches_reference,
    exact_attention,
    normal,
    random_mask,
    random_qkv,
)
from targets import runnable, use_target

import anyattn
from anyattn._call import training
from anyattn._call.tangents import jvp
from anyattn._expr.nodes import table_name
from anyattn._problem.options import Arguments

pytestmark = posix_only


def read_past_the_end():
    array = guarded(np.zeros(5), "after")
    print(np.lib.stride_tricks.as_strided(array, (6,)).sum())


def test_a_guard_page_ends_the_process():
    with pytest.raises(AssertionError, match=r"Segmentation fault|Bus error"):
        run_isolated(read_past_the_end)


def attend_between_guards(target, dtype, sizes, mask_dtype, step):
    def place(array):
        return guarded(array, side)[..., ::step, ::step]

    # Keys below, at and above the tiles and splits. Each kernel is compiled only once.
    # Five queries of two heads leave the decode kernel's last pass of rows part empty.
    shapes = [(rows, keys) for rows in (5, 9, 24, 49) for keys in (2, 7, 64, 129, 515)]
    shapes += [(5, 1027), (9, 1027)]
    common = {"batch": 2, "heads": 4, "kv_heads": 2, "dtype": dtype, **sizes}
    with use_target(runnable(target)):
        for side in ("before", "after"):
            guard_what_anyattn_allocates(side)
            for rows, keys in shapes:
                inputs = [place(x) for x in random_qkv(rows, keys, **common)]
                mask = place(random_mask((rows, keys), mask_dtype)) if mask_dtype else None
                far = {"window": (3, 1 << 40), "q_offset": [-rows - 1, keys - 1]}
                for options in ({}, {"causal": True, "kv_lengths": [keys, 1]}, far):
                    anyattn.set_num_threads(1 if options else 3)
                    assert_matches_reference(*inputs, mask=mask, return_lse=True, **options)


@pytest.mark.parametrize(
    ("target", "dtype", "head_size", "value_size", "mask", "step"),
    [
        ("host", "float32", 8, 8, None, 1),
        ("host", "float32", 1, 3, "bool", 1),
        ("host", "float16", 19, 33, "float16", 1),
        ("host", "bfloat16", 7, 17, "bool", 1),
        ("host", "bfloat16", 6, 16, None, 1),
        ("host", "float64", 5, 3, "float64", 1),
        ("host", "float32", 5, 9, "float32", -1),
        (OTHER_X86, "float16", 17, 5, "bool", 1),
    ],
)
def test_nothing_outside_an_array_is_touched(target, dtype, head_size, value_size, mask, step):
    sizes = {"head_size": head_size, "value_size": value_size}
    run_isolated(attend_between_guards, target, dtype, sizes, mask, step)


def differentiate(arrays, options, place):
    q, k, v = map(place, arrays)
    arguments = Arguments(
        q, k, v, **options | {name: place(options[name]) for name in ("bias", "sinks")}
    )
    out, lse, stats = training.forward(arguments._replace(return_lse=True))
    upstream = {
        "grad_out": place(normal(out.shape, out.dtype)),
        "grad_lse": place(normal(lse.shape)),
    }
    return training.backward(arguments, out=out, stats=stats, wanted=("bias", "sinks"), **upstream)


def differentiate_between_guards():
    calls, sizes = [], {"batch": 2, "heads": 2, "kv_heads": 1, "head_size": 19, "value_size": 5}
    for rows, keys in [(1, 2), (9, 129), (33, 7), (131, 257)]:
        arrays = random_qkv(rows, keys, dtype="float16", **sizes)
        options = {"bias": random_mask((rows, keys), "float32"), "sinks": normal(2)}
        far = {"window": (3, 1 << 40), "q_offset": [-rows - 1, keys - 1]}
        calls += [(arrays, options | more) for more in ({}, {"causal": True}, far)]
    expected = [differentiate(*call, np.asarray) for call in calls]
    for side in ("before", "after"):
        guard_what_anyattn_allocates(side)
        for call, gradients in zip(calls, expected, strict=True):
            assert all(np.isfinite(each).all() for each in gradients.values())
            np.testing.assert_equal(differentiate(*call, partial(guarded, side=side)), gradients)


def test_the_backward_kernel_touches_nothing_outside_an_array():
    run_isolated(differentiate_between_guards)


def with_every_table(rows, keys, place):
    """The gradients of tables and slopes, and the tangents. Each table is read to both its ends."""
    sizes = {"batch": 2, "heads": 2, "kv_heads": 1, "head_size": 19, "value_size": 5}
    q, k, v = map(place, random_qkv(rows, keys, **sizes))
    shapes = (2, rows + keys - 1), (2, 2, rows), (keys,), (rows, keys)
    relative, by_row, by_key, by_pair = (anyattn.table(place(normal(it))) for it in shapes)
    blocks = anyattn.table(place(random_mask((-(-rows // 16), -(-keys // 16)), hidden=0.2)))
    arguments = Arguments(
        q, k, v, return_lse=True, q_offset=0,
        q_lengths=place(np.int32([rows // 2, rows])), kv_lengths=place(np.int32([1, keys])),
        k_scale=place(normal(19)), v_scale=place(normal(5)), alibi_slopes=place(normal(2) / 50),
        mask_mod=lambda b, h, i, j: blocks[i // 16, j // 16],
        score_mod=lambda s, b, h, i, j: (
            s * by_row[b, h, i] + relative[h, i - j + keys - 1] + by_key[j] * by_pair[i, j]
        ),
    )  # fmt: skip
    out, _, stats = training.forward(arguments)
    wanted = ["alibi_slopes", *(table_name("score_mod", slot) for slot in range(len(shapes)))]
    found = training.backward(
        arguments, out=out, stats=stats, grad_out=place(normal(out.shape)), wanted=wanted
    )
    assert found.keys() == {*"qkv", *wanted}
    return [*found.values(), *jvp(arguments, {"q": q, "k": k, "v": v})[3:]]


def learn_between_guards():
    shared_functions.start()
    sizes = [(1, 2), (9, 129), (33, 7), (131, 257)]
    expected = [with_every_table(*size, np.asarray) for size in sizes]
    for side, threads in (("before", 1), ("after", 1), ("after", 3)):
        guard_what_anyattn_allocates(side)
        anyattn.set_num_threads(threads)
        for size, results in zip(sizes, expected, strict=True):
            assert all(np.isfinite(each).all() for each in results)
            np.testing.assert_equal(with_every_table(*size, partial(guarded, side=side)), results)


def test_gradients_of_tables_and_tangents_touch_nothing_outside_an_array():
    run_isolated(learn_between_guards)


def learn_a_table_by_token():
    q, k, v = (x[0].swapaxes(0, 1) for x in random_qkv(90, 90, heads=2, kv_heads=1))
    offsets, row = np.array([0, 40, 47, 90]), 3 * PAGE // 4
    gates, starts = anyattn.table(normal((2, row))), anyattn.table(offsets + row // 3)
    arguments = Arguments(
        q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, layout="bshd", causal=True,
        score_mod=lambda s, b, h, i, j: s + gates[h, starts[b] + j],
    )  # fmt: skip
    shared_functions.start()
    out, _, stats = training.forward(arguments)
    name, gradient = table_name("score_mod", 1), guarded(np.zeros((2, row), "float32"), "before")
    for pages in gradient.reshape(2, 3, -1):
        forbid(pages[0])
        forbid(pages[2])
    training.backward(
        arguments, out=out, stats=stats, grad_out=out, wanted=[name], into={name: gradient}
    )
    assert gradient[:, row // 3 : row // 3 + 90].all()


def test_a_task_adds_only_the_part_of_a_table_that_it_read():
    """Or a table with an entry for each packed token would cost sequences times tokens."""
    run_isolated(learn_a_table_by_token)


def attend_with_hidden_keys_forbidden(queries):
    block = 2048
    key_blocks = np.arange(3 * block) // block
    ends = np.tile(key_blocks != 1, (queries, 1))
    scattered = ends & random_mask(ends.shape)
    for hidden, options in [
        ([1, 2], {"causal": True, "q_offset": block - queries}),
        ([0, 2], {"window": (block - queries, 0), "q_offset": 2 * block - queries}),
        ([1, 2], {"kv_lengths": [block]}),
        ([0, 1, 2], {"kv_lengths": [0]}),
        ([0, 2], {"mask": key_blocks == 1}),
        ([1], {"mask": ends}),
        ([1], {"mask": scattered}),
        ([1], {"mask": np.where(scattered, 0.5, -np.inf).astype("float32")}),
    ]:
        q, k, v = random_qkv(queries, 3 * block)
        exact, _ = exact_attention(q, k, v, **options)
        k, v = guarded(k, "before"), guarded(v, "before")
        for array in (k, v):
            for number in hidden:
                forbid(array.reshape(3, -1)[number])
        assert_accurate(anyattn.attention(q, k, v, **options), exact)


def test_hidden_blocks_are_never_read(queries):
    run_isolated(attend_with_hidden_keys_forbidden, queries)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def attend_to_a_long_sequence():
    q, k, v = np.random.default_rng(0).standard_normal((3, 40_960, 64), "float32")
    # Each thread adds a little, and the first call brings in LLVM.
    anyattn.set_num_threads(min(8, anyattn.get_num_threads()))
    anyattn.attention(q[:512], k[:512], v[:512], causal=True)
    before = resident_bytes("VmRSS")
    out = anyattn.attention(q, k, v, causal=True)
    print(resident_bytes("VmHWM") - before)
    assert_accurate(out[-3:], exact_attention(q[-3:], k, v, causal=True)[0])


@linux_only
def test_a_long_causal_sequence_adds_under_40_mb():
    output = 40_960 * 64 * 4
    assert output / 2 < int(run_isolated(attend_to_a_long_sequence)) < 40e6


def call_a_hundred_thousand_times():
    q, k, v = random_qkv(1, 700, heads=2)
    slopes, pages = np.ones(2, "float32"), k[0].swapaxes(0, 1).reshape(-1, 7, 2, 8)
    table = np.arange(100)[None]

    def call(number):
        # More lengths than there are plans kept, and a fresh function each time.
        keys = 1 + number % 700
        if number % 100 == 0:
            anyattn.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + number * j)
            anyattn.attention(q, k, v, alibi_slopes=slopes, return_lse=True)
            anyattn.paged_attention(q, pages, pages, table, [keys])
            with pytest.raises(anyattn.InputError):
                anyattn.attention(q, k, v, kv_lengths=-keys)
        elif number % 11 == 0:
            anyattn.attention(q, k[:, :, :keys], v[:, :, :keys])
        else:
            anyattn.attention(q, k, v)

    for number in range(8000):
        call(number)
    before = resident_bytes("VmRSS")
    for number in range(100_000):
        call(number)
    print(resident_bytes("VmRSS") - before)


@linux_only
def test_memory_stays_flat_over_many_calls():
    """One leaked object for each call would come to 1.6 MB or more."""
    assert int(run_isolated(call_a_hundred_thousand_times)) < 1e6
