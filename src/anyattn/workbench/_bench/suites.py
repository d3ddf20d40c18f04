"""The named suites."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from anyattn._core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from anyattn._problem.cases import (
    CUDNN,
    FLASH_ATTENTION,
    FLEX_ATTENTION,
    ONE_THREAD,
    ONNX_RUNTIME_GQA,
    OPENVINO_PAGED,
    PLAIN,
    PYTORCH,
    Case,
    parse_problem,
)
from anyattn.workbench._bench.sweep import sweep_cases

STARTUP, COMPILE, RING = "startup", "compile", "ring"


class Suite(NamedTuple):
    cases: tuple[Case, ...]
    fresh_groups: tuple[str, ...] = ()
    """The groups that are measured in fresh processes and have no cases."""
    rounds: int = 5
    turn_share: float = 1.0
    """Less than 1 shortens the turns, for a suite of many cases."""
    with_peers: bool = False
    """Its figures are ratios to the peers, which are therefore timed without being asked for."""
    device: str = "cpu"
    """Its default back end is the one that arrays on this kind of device choose."""


def _case(group: str, name: str, shape: tuple[int, int, int, int, int, int], **more: Any) -> Case:
    """`shape` is batch, heads, key/value heads, queries, keys, head size."""
    return Case(group, name, *shape, shape[-1], **more)


_TRAIN: dict[str, Any] = {"causal": True, "training": True, "rivals": (PYTORCH,)}

_MODELS = (
    _case("prefill", "single-head-4k", (1, 1, 1, 4096, 4096, 64)),
    _case("prefill", "bert", (8, 12, 12, 384, 384, 64)),
    _case("prefill", "vit", (8, 12, 12, 197, 197, 64)),
    _case("prefill", "whisper", (1, 6, 6, 1500, 1500, 64)),
    _case("prefill", "sdxl-cross", (2, 10, 10, 4096, 77, 64)),
    _case("prefill", "smollm-prefill", (1, 9, 3, 1024, 1024, 64), causal=True),
    _case("prefill", "llama-prefill", (1, 32, 8, 1024, 1024, 128), causal=True),
    _case("half", "sdxl-self-f16", (1, 4, 4, 4096, 4096, 64), dtype=FLOAT16),
    _case("half", "llama-prefill-bf16", (1, 32, 8, 1024, 1024, 128), dtype=BFLOAT16, causal=True),
    _case("decode", "llama-decode", (1, 32, 8, 1, 8192, 128)),
    _case("decode", "llama-decode-bf16", (1, 32, 8, 1, 8192, 128), dtype=BFLOAT16),
    _case("decode", "smollm-decode", (8, 9, 3, 1, 2048, 64)),
    _case("decode", "mha-decode", (1, 12, 12, 1, 1024, 64)),
    _case("overhead", "tiny", (1, 1, 1, 8, 8, 8)),
    _case("sparse", "causal-window", (1, 8, 8, 4096, 4096, 64), causal=True, window=(255, 0)),
    _case("sparse", "padded-batch", (16, 12, 12, 256, 256, 32), shortest_padded=16),
    _case("train", "smollm-train", (1, 9, 3, 1024, 1024, 64), **_TRAIN),
    _case("train", "gpt2-dropout", (2, 12, 12, 512, 512, 64), dropout_p=0.1, **_TRAIN),
)

# Shapes near the models', to show that no plan is keyed to those.
_NEIGHBOURS = (
    _case("prefill", "size-40", (2, 8, 8, 1024, 1024, 40)),
    _case("prefill", "size-72", (1, 16, 16, 729, 729, 72)),
    _case("prefill", "size-96-causal", (1, 8, 8, 1000, 1000, 96), causal=True),
    _case("prefill", "size-256-causal", (1, 8, 4, 768, 768, 256), causal=True),
    _case("prefill", "tokens-49", (64, 6, 6, 49, 49, 32)),
    _case("prefill", "odd-counts", (3, 5, 5, 333, 517, 64)),
    _case("prefill", "chunk-causal", (1, 14, 2, 127, 1531, 64), causal=True),
    _case("half", "size-80-f16", (2, 8, 8, 577, 577, 80), dtype=FLOAT16),
    _case("decode", "group-1", (1, 32, 32, 1, 1999, 96)),
    _case("decode", "group-2", (2, 8, 4, 1, 3001, 256)),
    _case("decode", "group-7", (3, 14, 2, 1, 4097, 64)),
    _case("decode", "group-8-f16", (1, 8, 1, 1, 16001, 128), dtype=FLOAT16),
    _case("decode", "queries-3", (1, 12, 12, 3, 1500, 72), causal=True),
    _case("decode", "queries-5-group-4", (1, 32, 8, 5, 4099, 128), causal=True),
    _case("sparse", "two-sided-window", (1, 12, 12, 2001, 2001, 64), window=(64, 64)),
)

_LONG = (1, 8, 8, 4096, 4096, 64)
_MEDIUM = (1, 8, 8, 2048, 2048, 64)
_LLAMA_DECODE = (1, 32, 8, 1, 8192, 128)
_FLEX: dict[str, Any] = {"causal": True, "rivals": (FLEX_ATTENTION,)}
_LOOP: dict[str, Any] = {"variant": "packed", "rivals": (PYTORCH,)}
_COST: dict[str, Any] = {"rivals": (PLAIN,)}
_CAUSAL_COST: dict[str, Any] = {"causal": True, **_COST}
_CHOSEN: dict[str, Any] = {"variant": "chosen-keys", **_COST}

_VARIANTS = (
    _case("flex", "softcap", _LONG, variant="softcap", **_FLEX),
    _case("flex", "alibi", _LONG, variant="alibi", **_FLEX),
    _case("flex", "window", _LONG, window=(255, 0), **_FLEX),
    _case("flex", "documents", _LONG, variant="documents", **_FLEX),
    *(_case("drop-in", it, _MEDIUM, variant=it, **_FLEX) for it in ("drop-in", "drop-in-lists")),
    *(
        _case("blocks", it, _MEDIUM, variant=it, **_CAUSAL_COST)
        for it in ("blocks-32", "blocks-16")
    ),
    _case(
        "learned", "learned-bias", _MEDIUM, variant="learned-bias", training=True, **_CAUSAL_COST
    ),
    _case("packed", "varlen", _LONG, **_LOOP),
    _case("packed", "varlen-causal", _LONG, causal=True, **_LOOP),
    _case("indexed", "chosen-keys", (1, 32, 8, 1, 32768, 128), **_CHOSEN),
    _case("indexed", "chosen-keys-mqa", (1, 128, 1, 1, 32768, 576), **_CHOSEN),
    _case("cost", "window-as-mask-mod", _LONG, window=(255, 0), variant="mask_mod", **_COST),
    _case("cost", "llama-decode-paged", _LLAMA_DECODE, variant="paged", **_COST),
    _case("cost", "llama-decode-int8", _LLAMA_DECODE, variant="int8", **_COST),
    _case(
        "jvp", "jvp", (1, 8, 8, 2048, 2048, 64), causal=True, variant="jvp", rivals=(PYTORCH, PLAIN)
    ),
    _case(
        "sharing",
        "shared-prefix",
        (16, 32, 8, 1, 4096 + 64, 128),
        dtype=BFLOAT16,
        variant="shared-prefix",
        **_COST,
    ),
)

_ALONE: dict[str, Any] = {"rivals": (ONE_THREAD,)}
_NONE: dict[str, Any] = {"rivals": ()}

_SCALING = (
    _case("threads", "single-head-4k", (1, 1, 1, 4096, 4096, 64), **_ALONE),
    _case("threads", "single-head-causal", (1, 1, 1, 4096, 4096, 64), causal=True, **_ALONE),
    _case("threads", "single-head-1k", (1, 1, 1, 1000, 1000, 64), **_ALONE),
    _case("threads", "bert", (8, 12, 12, 384, 384, 64), **_ALONE),
    _case("threads", "llama-prefill", (1, 32, 8, 1024, 1024, 128), causal=True, **_ALONE),
    _case("threads", "single-head-decode", (1, 1, 1, 1, 65536, 128), **_ALONE),
    _case("threads", "one-group-decode", (1, 8, 1, 1, 16384, 128), **_ALONE),
    _case("threads", "llama-decode", _LLAMA_DECODE, **_ALONE),
    # Each cache takes 512 MiB.
    _case("memory", "grouped-f32", (2, 32, 8, 1, 32768, 128), **_NONE),
    _case("memory", "grouped-f16", (4, 32, 8, 1, 32768, 128), dtype=FLOAT16, **_NONE),
    _case("memory", "grouped-bf16", (4, 32, 8, 1, 32768, 128), dtype=BFLOAT16, **_NONE),
    _case("memory", "ungrouped-f32", (8, 16, 16, 1, 8192, 64), **_NONE),
    _case("memory", "ungrouped-f16", (16, 16, 16, 1, 8192, 64), dtype=FLOAT16, **_NONE),
    _case("memory", "ungrouped-bf16", (16, 16, 16, 1, 8192, 64), dtype=BFLOAT16, **_NONE),
)

_SHORT_DECODE = (1, 32, 8, 1, 100, 128)
_BESIDE_SDPA: dict[str, Any] = {"device": "cpu", "rivals": (PYTORCH,)}
_BESIDE_PLAIN: dict[str, Any] = {"device": "cpu", "rivals": (PLAIN,)}

_CALLS = (
    _case("tiny", "tiny", (1, 1, 1, 8, 8, 8), **_BESIDE_SDPA),
    _case("tiny", "tiny-train", (1, 1, 1, 8, 8, 8), training=True, **_BESIDE_SDPA),
    # Its lengths run from 108 down to 93.
    _case("shapes", "new-shapes", (1, 32, 8, 1, 108, 128), variant="new-shapes", **_BESIDE_PLAIN),
    *(
        _case("options", name, _SHORT_DECODE, variant=name, **_BESIDE_PLAIN)
        for name in ("softcap-alibi", "ready-made-mask", "own-mask_mod", "own-score_mod", "paged")
    ),
    *(
        _case("append", name, shape, variant=name, dtype=dtype, **_BESIDE_PLAIN)
        for name, shape, dtype in (
            ("append-token", (1, 32, 8, 1, 101, 128), FLOAT32),
            ("append-rotary", (1, 32, 8, 1, 101, 128), FLOAT32),
            ("append-int8-prompt", (1, 32, 8, 1, 2048, 128), BFLOAT16),
        )
    ),
)


_CACHES = {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16, "int8": BFLOAT16, "float8": BFLOAT16}
"""For each kind of KV cache, the type of q."""
_ROTATED_BYTES = 192 << 20


def _serving(
    group: str,
    name: str,
    shape: tuple[int, int, int, int, int, int],
    caches: str = "f16 bf16 int8",
    variant: str = "",
    **more: Any,
) -> Iterator[Case]:
    """A few queries over a long cache take turns on copies of it, as a model's layers do."""
    for cache in caches.split():
        stored = cache if cache.endswith("8") else ""
        traits = {"dtype": _CACHES[cache], "rivals": (OPENVINO_PAGED, ONNX_RUNTIME_GQA), **more}
        traits["variant"] = "-".join(filter(None, (variant, stored))) or None
        case = replace(_case(group, f"{name}-{cache}", shape, causal=True), **traits)
        columns = case.head_size * (1 if variant == "mla" else 2)
        size = case.batch * case.kv_heads * case.keys * columns * (1 if stored else case.dtype.size)
        is_long = case.keys >= 256 * max(case.queries, 4)
        yield replace(case, layers=-(-_ROTATED_BYTES // size) if is_long else 1)


_EVERY_CACHE = "f32 f16 bf16 int8"

_SERVING = (
    *_serving("prefill", "prefill", (1, 32, 8, 1024, 1024, 128), _EVERY_CACHE),
    *_serving("decode", "decode", _LLAMA_DECODE, f"{_EVERY_CACHE} float8"),
    *_serving("short", "keys-128", (1, 32, 8, 1, 128, 128)),
    *_serving("short", "keys-512", (1, 32, 8, 1, 512, 128), "bf16"),
    *_serving("short", "small-model", (1, 9, 3, 1, 128, 64), "bf16"),
    *_serving("ragged", "ragged", (8, 32, 8, 1, 4096, 128), variant="ragged"),
    *_serving("speculative", "tokens-4", (1, 32, 8, 4, 8192, 128)),
    *_serving("mla", "mla", (1, 16, 1, 1, 8192, 576), variant="mla", value_size=512),
    *_serving("cost", "pages", _LLAMA_DECODE, _EVERY_CACHE, "paged", **_COST),
    *_serving("cost", "cache", _LLAMA_DECODE, "int8 float8", **_COST),
)


def _gpu(group: str, shape: tuple[int, int, int, int, int, int], **more: Any) -> Case:
    rivals = (FLEX_ATTENTION,) if group == "variants" else (FLASH_ATTENTION, CUDNN)
    more = {"dtype": FLOAT16, "training": group == "train", **more}
    case = _case(group, "", shape, device="cuda", rivals=rivals, **more)
    traits = [word for word in ("causal", "window") if getattr(case, word)]
    words = ["x".join(map(str, shape)), case.dtype.name, *traits, case.variant]
    return replace(case, name="-".join(filter(None, words)))


def _square(tokens: int, size: int) -> tuple[int, int, int, int, int, int]:
    """FlashAttention's benchmark shapes: 16,384 tokens in a batch, and 2,048 channels."""
    return 16384 // tokens, 2048 // size, 2048 // size, tokens, tokens, size


_GPU = (
    *(
        _gpu(group, _square(tokens, size), causal=causal)
        for group, size, tokens, causal in itertools.product(
            ("prefill", "train"), (64, 128), (4096, 16384), (False, True)
        )
    ),
    _gpu("prefill", _square(1024, 128), causal=True),
    _gpu("prefill", _square(8192, 256), causal=True),
    _gpu("prefill", (2, 32, 8, 8192, 8192, 128), causal=True, dtype=BFLOAT16),
    _gpu("train", (2, 32, 8, 8192, 8192, 128), causal=True, dtype=BFLOAT16),
    _gpu("decode", (1, 32, 8, 1, 65536, 128)),
    _gpu("decode", (16, 32, 8, 1, 8192, 128)),
    _gpu("decode", (64, 32, 8, 1, 2048, 128)),
    _gpu("decode", (8, 32, 32, 1, 8192, 64)),
    _gpu("variants", _square(8192, 128), causal=True, window=(1024, 0)),
    *(
        _gpu("variants", _square(8192, 128), causal=True, variant=name)
        for name in ("softcap", "alibi", "documents")
    ),
)


def _iree(tag: str, shapes: Iterable[tuple[int, int, int, int]]) -> Suite:
    """iree-kernel-benchmark's. A shape is batch times heads, queries, head size, keys."""
    names = [
        f"attention_{heads}x{queries}x{size}x{size}x{keys}x{dtype}"
        for heads, queries, size, keys in shapes
        for dtype in ("f16", "f8E4M3FNUZ")
    ]
    return Suite(tuple(replace(parse_problem(name), group=tag) for name in names))


_LLM = itertools.product(
    (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192), (1024, 2048, 4096, 8192, 16384), (64, 128)
)
_SDXL = ((1, 4096), (2, 1024), (4, 4096), (8, 1024), (20, 4096), (40, 1024))

_CUBEK = (
    _case("cubek", "bert", (8, 12, 12, 128, 128, 64), dtype=FLOAT16),
    _case("cubek", "gpt2", (4, 12, 12, 1024, 1024, 64), dtype=FLOAT16, causal=True),
    _case("cubek", "llama", (4, 32, 32, 2048, 2048, 128), dtype=FLOAT16, causal=True),
    _case("cubek", "long-context", (1, 16, 16, 4096, 4096, 128), dtype=FLOAT16, causal=True),
    _case("cubek", "encoder-decoder", (2, 16, 16, 512, 1024, 128), dtype=FLOAT16),
)

SUITES = {
    "models": Suite(_MODELS, (STARTUP, RING)),
    "neighbours": Suite(_NEIGHBOURS),
    "variants": Suite(_VARIANTS, (COMPILE,)),
    "serving": Suite(_SERVING, rounds=9, with_peers=True),
    "sweep": Suite(sweep_cases(), rounds=3, turn_share=0.25),
    "calls": Suite(_CALLS, rounds=9, with_peers=True),
    "scaling": Suite(_SCALING),
    "llm": _iree("llm", ((heads, tokens, size, tokens) for heads, tokens, size in _LLM)),
    "sdxl": _iree("sdxl", ((b, m, 64, keys) for b, m in _SDXL for keys in (m, 64))),
    "bert": _iree("bert", ((12, 384, 64, 384), (768, 4096, 64, 64))),
    "llama3-405b": _iree("llama3-405b", ((512, m, 128, m) for m in range(1024, 8193, 1024))),
    "cubek": Suite(_CUBEK),
    "gpu": Suite(_GPU, with_peers=True, device="cuda"),
}
