"""The table of docs/support.md is what the back ends say. Running this file writes it."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from anyattn._backends.dispatch import BACKENDS
from anyattn._call.preparing import prepare_call
from anyattn._core.dtypes import QUANTISED
from anyattn._problem.options import COMPUTED_WITH, Arguments

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
_TABLE = re.compile(r"^\| Feature \|.*\n(?:\|.*\n)*", re.MULTILINE)


def problem(dtype="float32", size=8, kv_heads=2, training=False, **options):
    q, k = (np.zeros((1, heads, 4, size), dtype) for heads in (2, kv_heads))
    v = options.pop("v", k)
    if "cu_seqlens_q" in options:
        q, k, v = (x[0].swapaxes(0, 1) for x in (q, k, v))
        options["layout"] = "bshd"
    elif "block_table" in options:
        k = v = k.swapaxes(1, 2)
    given = Arguments(q, k, v, **options, backend="reference")
    return replace(prepare_call(given).problem, training=training)


def features():
    """For each, whether a back end has it."""
    floats = ("float64", "float32", "float16", "bfloat16")
    packed = {"cu_seqlens_q": [0, 4], "cu_seqlens_k": [0, 4]}
    pages = {"block_table": [[0]], "kv_lengths": 4}
    channels = dict.fromkeys(("k_scale", "v_scale"), np.ones(8))
    problems = {
        **{name: problem(name) for name in floats},
        **{f"{dtype} storage": problem(dtype.numpy) for dtype in QUANTISED},
        **{f"Head size {size}": problem(size=size) for size in (72, 256, 1024, 2048)},
        "V with its own head size": problem(v=np.zeros((1, 2, 4, 3), np.float32)),
        "Grouped heads (GQA, MQA)": problem(kv_heads=1),
        "Per-channel `k_scale` and `v_scale`": problem(**channels),
        "`varlen_attention`": problem(**packed),
        "`paged_attention`": problem(**pages),
        "Gradients": problem(training=True),
        "Gradients of `varlen_attention`": problem(training=True, **packed),
        "Gradients through pages": problem(training=True, **pages),
        "Gradients with `kv_indices`": problem(training=True, kv_indices=[0]),
        "Gradients with per-channel scales": problem(training=True, **channels),
        "Gradients with quantised storage": problem("int8", training=True),
    }
    backends = BACKENDS.values()
    options = [name for name in COMPUTED_WITH if name not in (*packed, "block_table")]
    return {
        **{name: [not each.lacks(it) for each in backends] for name, it in problems.items()},
        **{f"`{name}`": [name in each.options for each in backends] for name in options},
    }


def current_page():
    rows = [["Feature", *(f"`{name}`" for name in BACKENDS)], ["---"] * (len(BACKENDS) + 1)]
    for name, answers in features().items():
        rows.append([name, *("yes" if it else "no" for it in answers)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page, tables = _TABLE.subn(table, PAGE.read_text(encoding="utf-8"))
    assert tables == 1
    return page


def test_the_page_is_current():
    stale = "docs/support.md is stale; run `python tests/backends/test_support_table.py`"
    assert PAGE.read_text(encoding="utf-8") == current_page(), stale


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
