"""The table of docs/support.md is what the back ends say. Running this file writes it."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from anyattn._backends.dispatch import BACKENDS
from anyattn._call.preparing import prepare_call
from anyattn._core.dtypes import QUANTISED
from anyattn._problem.options import Arguments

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
    """One problem for each."""
    floats = ("float64", "float32", "float16", "bfloat16")
    scores, per_head = np.zeros((4, 4), np.float32), np.ones(2, np.float32)
    options = {
        "causal": True, "window": (1, 1), "q_offset": 0, "kv_lengths": 3, "q_lengths": 3,
        "mask": scores == 0, "bias": scores, "softcap": 5, "alibi_slopes": per_head,
        "sinks": per_head,
        "score_mod": lambda score, b, h, i, j: score + i, "mask_mod": lambda b, h, i, j: j < i,
        "dropout_p": 0.5, "return_lse": True,
    }  # fmt: skip
    packed = {"cu_seqlens_q": [0, 4], "cu_seqlens_k": [0, 4]}
    pages = {"block_table": [[0]], "kv_lengths": 4}
    return {
        **{name: problem(name) for name in floats},
        **{f"{dtype} storage": problem(dtype.numpy) for dtype in QUANTISED},
        "`q_scale`, `k_scale`, `v_scale`": problem(q_scale=2, k_scale=2, v_scale=2),
        **{f"Head size {size}": problem(size=size) for size in (72, 256, 1024, 2048)},
        "V with its own head size": problem(v=np.zeros((1, 2, 4, 3), np.float32)),
        "Grouped heads": problem(kv_heads=1),
        **{f"`{name}`": problem(**{name: value}) for name, value in options.items()},
        "`varlen_attention`": problem(**packed),
        "`paged_attention`": problem(**pages),
        "Gradients": problem(training=True),
        "Gradients of `varlen_attention`": problem(training=True, **packed),
        "Gradients through pages": problem(training=True, **pages),
        "Gradients with quantised storage": problem("int8", training=True),
    }


def current_page():
    rows = [["Feature", *(f"`{name}`" for name in BACKENDS)], ["---"] * (len(BACKENDS) + 1)]
    for name, it in features().items():
        rows.append(
            [name, *("no" if backend.lacks(it) else "yes" for backend in BACKENDS.values())]
        )
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page, tables = _TABLE.subn(table, PAGE.read_text(encoding="utf-8"))
    assert tables == 1
    return page


def test_the_page_is_current():
    stale = "docs/support.md is stale; run `python tests/backends/test_support_table.py`"
    assert PAGE.read_text(encoding="utf-8") == current_page(), stale


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
