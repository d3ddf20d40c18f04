"""The named suites, and the choice of cases from them."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyattn._core.checks import shown
from anyattn._core.dtypes import BFLOAT16, FLOAT16
from anyattn._core.errors import InputError
from anyattn._problem.cases import FLEX_ATTENTION, ONE_THREAD, PLAIN, PYTORCH, Case
from anyattn.workbench._bench.published import PUBLISHED
from anyattn.workbench._bench.sweep import sweep_cases

STARTUP, COMPILE, RING = "startup", "compile", "ring"

_MOST_CHOICES_SHOWN = 24


class Suite(NamedTuple):
    cases: tuple[Case, ...]
    fresh_groups: tuple[str, ...] = ()
    """The groups that are measured in fresh processes and have no cases."""
    rounds: int = 5
    turn_share: float = 1.0
    """Less than 1 shortens the turns, for a suite of many cases."""
    with_peers: bool = False
    """Its figures are ratios to the peers, which are therefore timed without being asked for."""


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
_LLAMA_DECODE = (1, 32, 8, 1, 8192, 128)
_FLEX: dict[str, Any] = {"causal": True, "rivals": (FLEX_ATTENTION,)}
_LOOP: dict[str, Any] = {"variant": "packed", "rivals": (PYTORCH,)}
_COST: dict[str, Any] = {"rivals": (PLAIN,)}

_VARIANTS = (
    _case("flex", "softcap", _LONG, variant="softcap", **_FLEX),
    _case("flex", "alibi", _LONG, variant="alibi", **_FLEX),
    _case("flex", "window", _LONG, window=(255, 0), **_FLEX),
    _case("flex", "documents", _LONG, variant="documents", **_FLEX),
    _case("packed", "varlen", _LONG, **_LOOP),
    _case("packed", "varlen-causal", _LONG, causal=True, **_LOOP),
    _case("cost", "window-as-mask-mod", _LONG, window=(255, 0), variant="mask_mod", **_COST),
    _case("cost", "llama-decode-paged", _LLAMA_DECODE, variant="paged", **_COST),
    _case("cost", "llama-decode-int8", _LLAMA_DECODE, variant="int8", **_COST),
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
)

SUITES = {
    "models": Suite(_MODELS, (STARTUP, RING)),
    "neighbours": Suite(_NEIGHBOURS),
    "variants": Suite(_VARIANTS, (COMPILE,)),
    "sweep": Suite(sweep_cases(), rounds=3, turn_share=0.25),
    "calls": Suite(_CALLS, rounds=9, with_peers=True),
    "scaling": Suite(_SCALING),
    **{name: Suite(cases) for name, cases in PUBLISHED.items()},
}


def select(suite: Suite, groups: Sequence[str], names: Sequence[str]) -> Suite:
    """The cases in any of `groups` or with any of `names`; with neither, the whole suite."""
    if not groups and not names:
        return suite
    known_groups = [*(case.group for case in suite.cases), *suite.fresh_groups]
    _check_known("group", groups, known_groups)
    _check_known("case", names, [case.name for case in suite.cases])
    cases = tuple(case for case in suite.cases if case.group in groups or case.name in names)
    fresh_groups = tuple(group for group in suite.fresh_groups if group in groups)
    return suite._replace(cases=cases, fresh_groups=fresh_groups)


def without_pytorch(suite: Suite) -> Suite:
    return suite._replace(
        cases=tuple(case for case in suite.cases if not (case.training or case.device)),
        fresh_groups=tuple(group for group in suite.fresh_groups if group != RING),
    )


def _check_known(kind: str, wanted: Sequence[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            names = list(dict.fromkeys(known))
            if len(names) > _MOST_CHOICES_SHOWN:
                names = [*difflib.get_close_matches(name[:99], names, 5, 0), "and others like them"]
            choices = ", ".join(names)
            raise InputError(f"this suite has no {kind} {shown(name)}; choose from {choices}")
