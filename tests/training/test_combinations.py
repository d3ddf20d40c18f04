"""Seeded random calls. The seed picks the options, and each set of them runs at several sizes."""

import itertools
import random

import pytest
from training.oracle import learned, qkv, torch

FEATURES = (
    "mask",
    "bias",
    "sinks",
    "softcap",
    "alibi",
    "score_mod",
    "mask_mod",
    "scale",
    "dropout",
)


def score_mod(score, b, h, q_idx, kv_idx):
    return score + (score + h).sin() / 2 - (q_idx + kv_idx + b) % 3


def mask_mod(b, h, q_idx, kv_idx):
    return (q_idx // 16 + kv_idx // 40 + h + b) % 3 != 0


def length(draw):
    if draw.random() < 0.5:
        return draw.choice([8, 24, 64, 96, 128, 192]) + draw.choice([-1, 0, 1])
    return draw.randint(1, 220)


def random_options(draw, features, scores, dtype):
    def broadcast():
        return [draw.choice([size, size, 1]) for size in scores[:3]] + [scores[3]]

    makers = {
        "mask": lambda: {"mask": learned(*broadcast(), dtype=dtype, hidden=draw.random())},
        "bias": lambda: {"bias": learned(*broadcast(), dtype=dtype)},
        "sinks": lambda: {"sinks": learned(scores[1], dtype=dtype)},
        "softcap": lambda: {"softcap": draw.uniform(0.5, 8)},
        "alibi": lambda: {"alibi_slopes": torch.rand(scores[1]) / 32},
        "score_mod": lambda: {"score_mod": score_mod},
        "mask_mod": lambda: {"mask_mod": mask_mod},
        "scale": lambda: {"k_scale": draw.uniform(0.5, 1.5), "v_scale": draw.uniform(-2, 2)},
        "dropout": lambda: {"dropout_p": draw.uniform(0.05, 0.6), "seed": draw.getrandbits(64)},
    }
    options = {"causal": draw.random() < 0.5, "return_lse": draw.random() < 0.5}
    if draw.random() < 0.4:
        options["window"] = (draw.choice([None, 0, 9, 70]), draw.choice([None, 0, 30]))
    if draw.random() < 0.3:
        options["q_offset"] = [draw.randint(-20, 60) for _ in range(scores[0])]
    for feature in features:
        options |= makers[feature]()
    return options


@pytest.mark.parametrize("seed", range(10))
def test_random_call(check, seed):
    draw = random.Random(seed)
    features = FEATURES if seed < 2 else draw.sample(FEATURES, 4)
    dtype = draw.choice([torch.float64, torch.float32, torch.float32, torch.half, torch.bfloat16])
    is_packed = seed % 3 == 1
    for _ in range(6):
        batch, kv_heads, queries, keys = (
            draw.randint(1, 3),
            draw.randint(1, 2),
            *map(length, [draw] * 2),
        )
        heads = kv_heads * draw.randint(1, 3)
        options = random_options(draw, features, (batch, heads, queries, keys), dtype)
        q, k, v = qkv(queries, keys, batch=batch, heads=heads, kv_heads=kv_heads, dtype=dtype)
        if is_packed:
            for name, most in (("cu_seqlens_q", queries), ("cu_seqlens_k", keys)):
                lengths = [most, *(draw.randint(0, most) for _ in range(batch - 1))]
                options[name] = [0, *itertools.accumulate(lengths)]
            ends = [options[f"cu_seqlens_{name}"][-1] for name in "qkk"]
            tokens = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
            q, k, v = (x[:end] for x, end in zip(tokens, ends, strict=True))
        elif draw.random() < 0.5:
            options["kv_lengths"] = [draw.randint(0, keys) for _ in range(batch)]
        check(q, k, v, slack=2, **options)
