"""Every option that a file holds reaches the call and its check."""

import numpy as np
import pytest
from support import assert_accurate, exact_attention, normal

import anyattn

BIAS, KEEP = normal((4, 5, 7)), np.tri(5, 7, 1, dtype=bool)
PER_HEAD = np.float32([0.5, 0.25, 2, 1])
REFERENCE = ("--backend", "reference")


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        (
            {"key_scale": 0.5, "vscale": [2.0], "q_descale": 3.0},
            {"q_scale": 3, "k_scale": 0.5, "v_scale": 2},
        ),
        ({"attn_bias": BIAS, "attention_mask": KEEP}, {"bias": BIAS, "mask": KEEP}),
        ({"attn_bias": KEEP}, {"mask": KEEP}),
        ({"causal": True}, {"causal": True}),
        ({"kv_indices": [6, -1, 2]}, {"kv_indices": [2, 6]}),
        ({"is_causal": 0, "dropout_p": 0.0, "softcap": 0.0, "window_size": (-1, -1)}, {}),
        ({"is_causal": [1], "q_offset": 0}, {"causal": True, "q_offset": 0}),
        ({"window_size": (1, -1), "start_pos": [1, 3]}, {"window": (1, None), "q_offset": [1, 3]}),
        ({"window_size_left": 2, "right_window_size": 1}, {"window": (2, 1)}),
        ({"sliding_window": 3, "causal": 1}, {"window": (2, 0)}),
        ({"sliding_window": 3, "window": (2, 0), "causal": 1}, {"window": (2, 0)}),
        ({"cache_seqlens": np.int32([7, 3])}, {"kv_lengths": [7, 3]}),
        ({"sm_scale": np.float16(0.5), "logits_soft_cap": 2}, {"scale": 0.5, "softcap": 2}),
        ({"slopes": PER_HEAD, "s_aux": PER_HEAD}, {"alibi_slopes": PER_HEAD, "sinks": PER_HEAD}),
    ],
    ids=lambda names: "+".join(names),
)
def test_options_under_their_usual_names(result_of, qkv, saved, options):
    np.savez("in.npz", **qkv, **saved)
    assert_accurate(result_of("in.npz", *REFERENCE), exact_attention(**qkv, **options)[0])


def test_the_check_has_the_files_options(command, qkv, monkeypatch):
    def forgets_sinks(*arrays, **options):
        return attention(
            *arrays, **options | ({"sinks": None} if options["backend"] == "cpu" else {})
        )

    attention = anyattn.attention
    np.savez("in.npz", **qkv, sinks=PER_HEAD, causal=True, kv_lens=[7, 6])
    finished = command("run", "in.npz", "--check")
    assert (finished.status, finished.row("causal")) == (0, "True, from 'causal'")
    monkeypatch.setattr(anyattn, "attention", forgets_sinks)
    assert command("run", "in.npz", "--check").status == 1


def test_dropout_with_its_seed(result_of, qkv):
    np.savez("in.npz", **qkv, dropout=0.5, seed=3)
    expected = anyattn.attention(**qkv, dropout_p=0.5, seed=3, backend="reference")
    np.testing.assert_array_equal(result_of("in.npz", "--check", *REFERENCE), expected)


def test_a_layout_and_flags_that_agree(result_of, qkv):
    swapped = {name: array.swapaxes(1, 2) for name, array in qkv.items()}
    np.savez("in.npz", **swapped, layout="BSHD", window=(2, -1), scale=np.float32(0.1))
    exact, _ = exact_attention(**swapped, layout="bshd", window=(2, None), scale=0.1)
    flags = ("--window", "2", "none", "--scale", "0.1")
    assert_accurate(result_of("in.npz", *flags, *REFERENCE), exact)


def test_packed_sequences(result_of):
    (q, k, v), keep = normal((3, 9, 2, 8)), np.array([[1, 0, 1, 1, 1], [1, 1, 0, 1, 1]], bool)
    np.savez("in.npz", q=q, k=k, v=v, cu_seqlens=[0, 4, 9], is_causal=True, mask=keep)
    out = result_of("in.npz", "--check")
    for rows, mask in ((slice(4), keep[0, :4]), (slice(4, 9), keep[1])):
        exact, _ = exact_attention(q[rows], k[rows], v[rows], layout="bshd", causal=True, mask=mask)
        assert_accurate(out[rows], exact)


def test_pages(result_of, qkv):
    k, v = (qkv[name][:, :, :6].swapaxes(1, 2).reshape(4, 3, 2, 8)[::-1] for name in "kv")
    np.savez(
        "in.npz", q=qkv["q"], k_cache=k, v_cache=v, page_table=[[3, 2], [1, 0]], seq_lens=[6, 4]
    )
    assert_accurate(result_of("in.npz", "--check"), exact_attention(**qkv, kv_lengths=[6, 4])[0])


@pytest.mark.parametrize(
    ("saved", "flags", "cause"),
    [
        ({"is_causal": True}, "", "--q-offset 0"),
        ({"causal": False}, "--causal", "causal False but the command has True"),
        ({"scale": 0.5}, "--scale 1", "scale 0.5 but"),
        ({"window": (1, 1)}, "--window 1 none", "but the command"),
        ({"causal": 2}, "", "one boolean"),
        ({"causal": "no"}, "", "made of numbers"),
        ({"scale": [1, 2]}, "", "one number"),
        ({"window": 3}, "", "two integers"),
        ({"window": (-2, 0)}, "", "-1 or more"),
        ({"sliding_window": 3}, "", "without causal"),
        ({"window": (1, 1), "window_left": 2}, "", "windows that differ"),
        ({"k_descale": np.ones((2, 1))}, "", "broadcast wrongly"),
        ({"dropout_p": 0.1}, "", "seed"),
        ({"layout": "sbhd"}, "", "layout"),
        ({"kv_lengths": [9, 9]}, "", "kv_lengths"),
        ({"cu_seqlens_q": [0, 5]}, "", "both"),
        ({"cu_seqlens": 3}, "", "list of integers"),
        ({"cu_seqlens": [0, 5], "cu_seqlens_k": [0, 7]}, "", "differ"),
        ({"block_table": [[0], [1]]}, "", "kv_lengths"),
    ],
)
def test_what_is_unclear_is_refused(refusal, qkv, saved, flags, cause):
    np.savez("in.npz", **qkv, **saved)
    line = refusal("run", "in.npz", *flags.split())
    assert line.count("in.npz") == 1 and cause in line
