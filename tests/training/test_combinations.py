"""Seeded random calls, which between them use every pair of options. Each runs at several sizes."""

import itertools
import random

import numpy as np
import pytest
from drawing import SEED, SWITCH, covering, pairs_apart
from gpu_runs import TEST_ALL, lacks
from support import with_offset
from training import derivatives as d
from training.oracle import learned, leaves_of, qkv, torch, with_table

import anyattn

SWITCHES = [
    *("causal", "window", "q_offset", "q_lengths", "kv_lengths", "return_lse"),
    *("bias", "sinks", "softcap", "mask_mod", "dropout_p", "q_scale"),
]
FACTORS = {
    "layout": ("bhsd", "bshd", "varlen"),
    "mask": (None, "bool", "learned"),
    "k_scale": ("number", "token", "channel"),
    "v_scale": (None, "token", "channel"),
    "score_mod": (None, "fixed", "learned"),
    **dict.fromkeys(["scale", "alibi_slopes"], (None, "learned")),
    **dict.fromkeys(SWITCHES, SWITCH),
}
VARIANTS = covering(FACTORS, conflicts=[])


def fixed_score_mod(score, b, h, q_idx, kv_idx):
    return score + (score + h).sin() / 2 - (q_idx + kv_idx + b) % 3


def learned_score_mod(table):
    return lambda s, b, h, i, j, *, q_pos: s * table[h, 0].tanh() + table[h, (q_pos - j) % 37]


def mask_mod(b, h, q_idx, kv_idx):
    return (q_idx // 16 + kv_idx // 40 + h + b) % 3 != 0


def length(draw):
    if draw.random() < 0.5:
        return draw.choice([8, 24, 64, 96, 128, 192]) + draw.choice([-1, 0, 1])
    return draw.randint(1, 220)


def draw_options(draw, variant, scores, lengths, dtype):
    def broadcast():
        return [draw.choice([size, size, 1]) for size in scores[:3]] + [scores[3]]

    def leaf(name, tensor):
        return tensor.to(wide).requires_grad_(variant[name] == "learned")

    (batch, heads, *_), wide = scores, torch.promote_types(dtype, torch.float32)
    mask = learned(*broadcast(), dtype=dtype, hidden=draw.random())
    values = {
        "causal": True,
        "window": (draw.choice([0, 9, 70]), draw.choice([None, 0, 30])),
        "q_offset": [draw.randint(-20, 60) for _ in range(batch)],
        "q_lengths": [draw.randint(0, most) for most in lengths[0]],
        "kv_lengths": [draw.randint(0, most) for most in lengths[1]],
        "mask": mask.isfinite() if variant["mask"] == "bool" else mask,
        "bias": learned(*broadcast(), dtype=dtype),
        "sinks": learned(heads, dtype=dtype),
        "scale": leaf("scale", torch.tensor(draw.uniform(-0.4, 0.4))),
        "softcap": draw.uniform(0.5, 8),
        "alibi_slopes": leaf("alibi_slopes", torch.rand(heads) / 32),
        "score_mod": fixed_score_mod,
        "mask_mod": mask_mod,
        "dropout_p": draw.uniform(0.05, 0.6),
        "q_scale": draw.uniform(0.5, 1.5),
    }
    options = {name: value for name, value in values.items() if variant[name]}
    if variant["score_mod"] == "learned":
        options |= {"score_mod": learned_score_mod, "table": learned(heads, 37, dtype=wide)}
    if variant["dropout_p"]:
        options["seed"] = draw.getrandbits(64)
    return options | {"return_lse": bool(variant["return_lse"])}


def draw_call(draw, variant, dtype):
    batch, kv_heads, queries, keys = (
        draw.randint(1, 3),
        draw.randint(1, 2),
        *map(length, [draw] * 2),
    )
    heads, layout = kv_heads * draw.randint(1, 3), variant["layout"]
    tensors = qkv(queries, keys, batch=batch, heads=heads, kv_heads=kv_heads, dtype=dtype)
    call, lengths = dict(zip("qkv", tensors, strict=True)), [[queries] * batch, [keys] * batch]
    if layout == "varlen":
        lengths = [[n, *(draw.randint(0, n) for _ in range(batch - 1))] for n in (queries, keys)]
        for name, each in zip("qk", lengths, strict=True):
            call[f"cu_seqlens_{name}"] = [0, *itertools.accumulate(each)]
        for name, each in zip("qkv", [*lengths, lengths[1]], strict=True):
            call[name] = call[name].transpose(1, 2).flatten(0, 1)[: sum(each)]
    elif layout == "bshd":
        call = {name: x.transpose(1, 2) for name, x in call.items()} | {"layout": layout}
    for name in "kv":
        shapes = {"token": (*call[name].shape[:-1], 1), "channel": (8,), "number": ()}
        if grain := variant[f"{name}_scale"]:
            scale = torch.rand(shapes[grain]) + 0.5
            call[f"{name}_scale"] = scale if scale.ndim else -scale.item()
    return call | draw_options(draw, variant, (batch, heads, queries, keys), lengths, dtype)


def draw_calls(number, backend, count):
    variant, draw = dict(VARIANTS[number]), random.Random(f"{SEED} {number}")
    dtype = ["float64", "float32", "bfloat16", "float32", "float16"][number % 5]
    dtype = getattr(torch, "float32" if lacks(backend, dtype) else dtype)
    for name in ("scale", "alibi_slopes"):
        if not variant[name]:
            variant[name] = draw.choice([None, "fixed"])
    for name in ("k_scale", "v_scale"):
        if variant[name] == "channel" and lacks(backend, f"gradients with a per-channel {name}"):
            variant[name] = "token"
    return (draw_call(draw, variant, dtype) for _ in range(count))


@pytest.mark.parametrize("number", range(len(VARIANTS)))
def test_random_call(check, backend, number):
    for call in draw_calls(number, backend, 4 if backend == "cpu" else 2):
        check(**call, slack=2)


@pytest.mark.parametrize("number", range(len(VARIANTS) if TEST_ALL else 3))
def test_random_call_in_forward_mode_or_twice(number):
    """The tangents of q, k and v have a kernel. A second derivative goes block by block."""
    call = next(draw_calls(number, "cpu", 1))
    del call["return_lse"]
    queries = call["q"].shape[1 if "layout" in call else 2]
    call = with_offset(call, np.diff(call.get("cu_seqlens_q", [0, queries])))
    leaves = {name: x.detach() for name, x in leaves_of(call).items()}
    options = {name: x for name, x in call.items() if name not in leaves}
    fixed = with_table(options | leaves)
    d.assert_derivative(d.tangents, {name: fixed.pop(name) for name in "qkv"}, fixed)
    if "table" in leaves:
        d.assert_derivative(
            d.reverse_over_reverse, leaves, lambda table: with_table(options | {"table": table})
        )
    else:
        d.assert_derivative(d.reverse_over_reverse, leaves, options)


def features_of(call):
    """Read off the arguments, whatever the variant meant them to be."""
    found = {name for name, value in call.items() if value is not False}
    found |= {f"learned {name}" for name in leaves_of(call).keys() & {"scale", "alibi_slopes"}}
    scales = (name for name in ("k_scale", "v_scale") if np.shape(call.get(name, 0)) == (8,))
    return found | {f"{name} per channel" for name in scales}


def test_every_pair_of_options_is_in_a_call():
    calls = [features_of(next(draw_calls(number, "cpu", 1))) for number in range(len(VARIANTS))]
    elsewhere = {"out", "kv_indices", "out_dtype", "tiles", "validate", "backend"}
    finer = {"table", "learned scale", "learned alibi_slopes", "k_scale per channel"}
    assert set().union(*calls) | elsewhere >= {*anyattn.attention.__kwdefaults__, *finer}
    assert pairs_apart(calls) == {"cu_seqlens_k and layout", "cu_seqlens_q and layout"}
