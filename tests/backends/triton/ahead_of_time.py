"""Compiles kernels for GPUs that are not here, and prints what they use as JSON.

It runs as a program of its own, because a process either interprets Triton or compiles it.
"""

import dataclasses
import json
import sys

import torch

import anyattn
from anyattn._backends import triton
from anyattn._backends.protocol import Tiles
from anyattn._backends.triton.devices import TARGETS
from anyattn._backends.triton.execution import TritonPlan
from anyattn._backends.triton.inspection import launches, report_on
from anyattn._call.preparing import prepare_call
from anyattn._problem.options import Arguments


def every_option(q, k):
    table = anyattn.table(torch.arange(k.shape[2]))
    keep = anyattn.table(torch.ones(k.shape[2], dtype=torch.bool))
    return {
        "mask": torch.ones(q.shape[2], k.shape[2], dtype=torch.bool),
        "bias": torch.zeros(k.shape[2]),
        "q_scale": 0.5,
        "k_scale": torch.ones(k.shape[2], 1),
        "v_scale": torch.ones(k.shape[2], 1),
        "sinks": torch.zeros(q.shape[1]),
        "alibi_slopes": torch.ones(q.shape[1]),
        "softcap": 30.0,
        "window": (100, 0),
        "kv_lengths": [7, 900],
        "q_lengths": [7, 16],
        "score_mod": lambda score, b, h, i, j: score * (j // 3 % 5) ** 2 + j / 41,
        "mask_mod": lambda b, h, i, j: keep[j + table[i]],
        "dropout_p": 0.1,
    }


def reports(case):
    """A case is target-dtype-head size-kind, and a kind may end in "+training"."""
    target, dtype, head_size, kind = case.split("-")
    kind, _, training = kind.partition("+")
    queries = {"decode": 1, "options": 16, "listed": 3}.get(kind, 4096)
    q = torch.empty(2, 32, queries, int(head_size), dtype=getattr(torch, dtype))
    k = q.new_empty(2, 8, 4096, int(head_size))
    extras = every_option(q, k) if kind == "options" else {}
    if kind == "listed":
        extras = {"kv_indices": torch.arange(600), "v_scale": torch.ones(int(head_size))}
    arguments = Arguments(q, k, k, backend="reference", causal=True, **extras)
    problem, _, inputs, _ = prepare_call(arguments, training=bool(training))
    if not extras:
        return [triton.inspect(problem, Tiles(), target)]
    plan = TritonPlan(problem, Tiles(16, 16), TARGETS[target])  # Small tiles compile quickly.
    return [report_on(launch, plan.gpu) for launch in launches(plan, inputs)]


if __name__ == "__main__":
    found = {case: list(map(dataclasses.asdict, reports(case))) for case in sys.argv[1:]}
    print(json.dumps(found))
