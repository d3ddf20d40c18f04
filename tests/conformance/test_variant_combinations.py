"""Random calls in every layout, which between them use every pair of options."""

import random

import numpy as np
import pytest
from drawing import SEED, SWITCH, covering, pairs_apart
from gpu_runs import lacks
from ragged import Ragged, packed, poison
from support import (
    FLOAT8,
    assert_result,
    normal,
    random_mask,
    random_stored,
    with_offset,
)

import anyattn

SWITCHES = [
    *("scale", "causal", "window", "q_offset", "q_lengths", "return_lse", "out", "out_dtype"),
    *("softcap", "alibi_slopes", "bias", "sinks", "score_mod", "mask_mod", "dropout_p", "tiles"),
]
# Which options a call has. Each mix compiles its own kernels, so dtypes are only drawn beside them.
FACTORS = {
    "layout": ("dense", "varlen", "paged", "paged with packed q"),
    "shared prefix": SWITCH,
    "q_scale": (None, "row"),
    "k_scale": (None, "row", "channel"),
    "v_scale": (None, "row", "channel"),
    "mask": (None, "bool", "float32"),
    **dict.fromkeys(SWITCHES, SWITCH),
}
CONFLICTS = [(("shared prefix", True), ("layout", layout)) for layout in ("dense", "varlen")]
# Listed keys have a kernel of their own, so the others need every pair without them.
VARIANTS = [
    *covering(FACTORS, CONFLICTS),
    *covering(FACTORS | {"kv_indices": [True]}, CONFLICTS, around=("kv_indices", True)),
]


def settled(number, backend):
    """A variant with its dtypes, and with the nearest thing to whatever the back end lacks."""
    variant, choose = dict(VARIANTS[number]), random.Random(f"{SEED} {number}").choice
    q_dtypes = ["float32", "bfloat16", "int8", "float64", "float32", "float16", choose(FLOAT8)]
    q = q_dtypes[number % len(q_dtypes)]
    q = variant["q"] = "float32" if lacks(backend, q) else q
    cache = [q, "int8", choose(FLOAT8)] + ["int32"] * (q in ("float32", "float64"))
    variant |= {"k": choose(cache), "v": choose(cache)}
    for name in ("q_scale", "k_scale", "v_scale"):
        if variant[name] == "row" or (variant[name] and lacks(backend, f"a per-channel {name}")):
            variant[name] = choose(["tensor", "head", "token", "token"])
    variant |= {"few queries": choose([1, 1, 4]), "block_kv": choose([None, 24, 100])}
    variant["head sizes"] = choose([(8, 8), (20, 12), (32, 32), (5, 33)])
    return {
        name: None if lacks(backend, name.removesuffix("_p")) else level
        for name, level in variant.items()
    }


def draw_lengths(draw, variant, group, is_first):
    """The first call has two long sequences that decode, and so can share a prefix."""
    batch, few = draw.randint(1, 4), variant["few queries"]
    q_lengths = [draw.choice([few, 24, few, 25, draw.randint(0, 50)]) for _ in range(batch)]
    # The decode kernel is compiled for its count of rows, so keep those counts few.
    q_lengths = [n if n * group >= 16 or n == 0 else few for n in q_lengths]
    if is_first:
        q_lengths = [few, few, 24]
    if variant["layout"] in ("dense", "paged"):
        q_lengths = q_lengths[:1] * len(q_lengths)
    near_a_tile = (draw.choice([16, 64, 128, 512]) + draw.randint(-1, 1) for _ in q_lengths)
    kv_lengths = [draw.choice([n, draw.randint(0, 40), draw.randint(0, 620)]) for n in near_a_tile]
    if is_first:
        kv_lengths[:2] = draw.randint(513, 620), draw.randint(300, 620)
    return q_lengths, kv_lengths


def draw_tensor(shape, dtype, grain, seed):
    if grain is None:
        return normal(shape, dtype, seed), None
    scale_shapes = {
        "tensor": None,
        "head": (shape[1], 1, 1),
        "token": (*shape[:3], 1),
        "channel": (shape[1], 1, shape[3]),
    }
    return random_stored(shape, dtype, scale_shapes[grain], seed)


def draw_options(draw, variant, shape, kv_heads, q_lengths):
    (batch, heads, queries, keys), seed = shape, draw.randrange(1000)
    change = draw.choice([0.01, 0.1, 0])
    document = anyattn.table(np.cumsum(~random_mask((batch, 700), hidden=change, seed=seed), 1))
    first, prefix = draw.randint(0, 620), draw.randint(0, 200)
    relative, gain = anyattn.table(normal((heads, 9), seed=seed)), draw.uniform(-1.5, 1.5)
    sides = [draw.choice([None, 0, 1, 63, 64, 65, *[draw.randint(0, 700)] * 4]) for _ in "lr"]
    offsets = [draw.randint(-queries - 2, keys + 2) for _ in range(batch)]
    lists = (batch, draw.choice([1, kv_heads]), queries, draw.choice([1, 31, 33, 200, 530]))
    values = {
        "scale": draw.choice([0.0, -0.3, 0.25]),
        "causal": True,
        "window": tuple(sides),
        "q_offset": draw.choice([offsets, offsets[0]]),
        "q_lengths": [draw.choice([n, draw.randint(0, n)]) for n in q_lengths],
        "kv_indices": np.random.default_rng(seed).integers(-1, keys, lists),
        "mask": random_mask((batch, 1, queries, keys), variant["mask"] or "bool", seed=seed),
        "bias": random_mask((heads, queries, keys), "float32", 0.1, seed + 1),
        "softcap": draw.uniform(0.5, 60),
        "alibi_slopes": np.abs(normal(draw.choice([heads, (batch, heads)]))) / 20,
        "sinks": normal(heads, seed=seed) * 3,
        "score_mod": lambda s, b, h, i, j, *, q_pos: (
            s * gain + relative[h, (q_pos - j + b) // 3 % 9]
        ),
        "mask_mod": lambda b, h, i, j: (
            (document[b, i + first] == document[b, j]) | (j + h < prefix)
        ),
        "dropout_p": draw.uniform(0.05, 0.6),
        "return_lse": True,
        "out_dtype": "float16" if variant["q"] == "float32" else "float32",
        "tiles": anyattn.Tiles(draw.choice([None, draw.randint(4, 60)]), variant["block_kv"]),
    }
    options = {name: value for name, value in values.items() if variant.get(name)}
    return options | ({"seed": draw.getrandbits(64)} if variant["dropout_p"] else {})


def draw_batch(draw, variant, is_first):
    kv_heads, seed = draw.choice([2, 1, 3, 5]), draw.randrange(1000)
    group = 1 if is_first else draw.choice([1, 1, 4, 7])
    q_lengths, kv_lengths = draw_lengths(draw, variant, group, is_first)
    batch, heads, queries, keys = len(q_lengths), kv_heads * group, max(q_lengths), max(kv_lengths)
    head_size, value_size = variant["head sizes"]
    shapes = {
        "q": (batch, heads, queries, head_size),
        "k": (batch, kv_heads, keys, head_size),
        "v": (batch, kv_heads, keys, value_size),
    }
    options = draw_options(draw, variant, (batch, heads, queries, keys), kv_heads, q_lengths)
    arrays = {}
    for number, (name, shape) in enumerate(shapes.items()):
        arrays[name], options[f"{name}_scale"] = draw_tensor(
            shape, variant[name], variant[f"{name}_scale"], seed + number
        )
    # Whether dropping a NaN value hides it is left open.
    if keys and draw.random() < 0.25 and not is_first:
        spoilt = arrays["k" if variant["dropout_p"] else draw.choice("kv")]
        spoilt[tuple(map(draw.randrange, spoilt.shape))] = poison((), spoilt.dtype)
    return Ragged(*arrays.values(), q_lengths, kv_lengths, options)


def draw_call(draw, variant, is_first=False):
    """The batch, and the name and arguments of the function that attends it."""
    batch, layout = draw_batch(draw, variant, is_first), variant["layout"]
    page_size = draw.choice([16, 1, 128, draw.randint(1, 150 if is_first else 700)])
    if layout == "dense":
        call = {"q": batch.q, "k": batch.k, "v": batch.v, "kv_lengths": batch.kv_lengths}
        name, call = "attention", with_offset(call | batch.options, batch.q.shape[2])
    elif layout == "varlen":
        name, call = "varlen_attention", batch.as_varlen()
    else:
        shared = draw.randint(300, 620) if variant["shared prefix"] else 0
        name, call = "paged_attention", batch.as_paged(page_size, layout != "paged", shared)
    if variant["out"]:
        natural = variant["q"] if variant["q"] not in ("int8", *FLOAT8) else "float32"
        shape = (*call["q"].shape[:-1], batch.v.shape[3])
        call["out"] = poison(shape, call.get("out_dtype", natural))
    return batch, name, call


def draw_calls(number, backend):
    variant, draw = settled(number, backend), random.Random(f"{SEED} calls of {number}")
    count = 10 if backend == "cpu" else 2
    return (draw_call(draw, variant, is_first=place == 0) for place in range(count))


def check_call(batch, name, call):
    result, (out, lse) = getattr(anyattn, name)(**call), batch.exact()
    if "cu_seqlens_q" in call:
        out, lse = packed(out, batch.q_lengths), packed(lse, batch.q_lengths).T
    assert_result(result, (out, lse), batch.q.dtype, call)
    if "out" in call:
        assert (result[0] if "return_lse" in call else result) is call["out"]


@pytest.mark.parametrize("number", range(len(VARIANTS)))
def test_random_calls(backend, number):
    for batch, name, call in draw_calls(number, backend):
        check_call(batch, name, call | {"backend": backend})


def features_of(call):
    """Read off the arguments, whatever the variant meant them to be."""
    found = {name for name, value in call.items() if value is not None}
    for name in {"k_scale", "v_scale"} & found:
        if np.shape(call[name])[-1:] > (1,):
            found.add(f"{name} per channel")
    if "block_table" in found and call["block_table"][0, 0] == call["block_table"][1, 0]:
        found.add("shared prefix")
    return found - {"q", "k", "v", "k_pages", "v_pages", "kv_lengths", "seed"}


def test_every_pair_of_options_is_in_a_call():
    first_calls = (next(draw_calls(number, "cpu"))[2] for number in range(len(VARIANTS)))
    calls = list(map(features_of, first_calls))
    elsewhere = {"kv_lengths", "seed", "layout", "validate", "backend"}
    finer = {"k_scale per channel", "v_scale per channel", "shared prefix"}
    assert set().union(*calls) | elsewhere >= {*anyattn.attention.__kwdefaults__, *finer}
    for some in (calls, [call for call in calls if "kv_indices" not in call]):
        assert pairs_apart(some) == {
            "block_table and cu_seqlens_k",
            "cu_seqlens_k and shared prefix",
        }
