"""Compiles kernels for GPUs that are not here, and prints what they use as JSON.

It runs as a program of its own, because a process either interprets Triton or compiles it.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

import anyattn
from anyattn.api.arguments import borrow
from anyattn.api.options import Options
from anyattn.api.preparing import prepare_call
from anyattn.backends.protocol import Gradients, Results, Tiles
from anyattn.backends.triton.devices import Gpu
from anyattn.backends.triton.execution import TritonPlan
from anyattn.backends.triton.launch import build
from anyattn.backends.triton.staging import Stage

GPUS = {
    "sm_80": Gpu("cuda", 80, 32, 108, 166912),
    "sm_90": Gpu("cuda", 90, 32, 132, 232448),
    "sm_100": Gpu("cuda", 100, 32, 148, 232448),
    "gfx942": Gpu("hip", "gfx942", 64, 304, 65536),
}


def launches(gpu, q, k, v, training=False, **options):
    """The forward kernels and, for training, the two backward ones after them."""
    options = Options(backend="reference", **options)
    problem, _, inputs, _ = prepare_call(q, k, v, options, None, training=training)
    plan, stage = TritonPlan(problem, Tiles(), gpu), Stage(problem, inputs, backward=training)
    found = list(plan.launches(stage, inputs, (stage.scratch(problem.out), None, None)))
    if training:
        stats = borrow("stats", torch.empty(*q.shape[:3], 2))
        results = Results(inputs.q, stats, inputs.q, None)
        found += plan.backward_launches(stage, inputs, results, Gradients(*inputs[:3]))
    return found


def every_option(q, k):
    table = anyattn.table(torch.arange(k.shape[2]))
    keep = anyattn.table(torch.ones(k.shape[2], dtype=torch.bool))
    return {
        "mask": torch.ones(q.shape[2], k.shape[2], dtype=torch.bool),
        "bias": torch.zeros(k.shape[2]),
        "sinks": torch.zeros(q.shape[1]),
        "alibi_slopes": torch.ones(q.shape[1]),
        "softcap": 30.0,
        "window": (100, 0),
        "kv_lengths": [7, 900],
        "score_mod": lambda score, b, h, i, j: score * (j // 3 % 5) ** 2,
        "mask_mod": lambda b, h, i, j: keep[j + table[i]],
        "dropout_p": 0.1,
    }


def resources(launch, gpu):
    kernel = build(launch, gpu)
    if gpu.platform == "hip":
        text = kernel.asm["amdgcn"]
        spilled = int(re.search(r"\.vgpr_spill_count:\s*(\d+)", text)[1])
    else:
        text = kernel.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            spilled = int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
    wanted = r"wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma|cp\.async\.bulk\.tensor"
    return {
        "instructions": sorted(set(re.findall(wanted, text))),
        "spilled": spilled,
        "shared": kernel.metadata.shared,
        "shared_limit": gpu.shared_bytes,
        "stages_lost": launch.stages - kernel.metadata.num_stages,
    }


def report(case):
    target, dtype, head_size, kind = case.split("-")
    queries = {"decode": 1, "options": 16}.get(kind, 4096)
    q = torch.empty(2, 32, queries, int(head_size), dtype=getattr(torch, dtype))
    k = q.new_empty(2, 8, 4096, int(head_size))
    options = every_option(q, k) if kind == "options" else {}
    training = kind in ("training", "options")
    found = launches(GPUS[target], q, k, k, training, causal=True, **options)
    return [resources(launch, GPUS[target]) for launch in found]


if __name__ == "__main__":
    print(json.dumps({case: report(case) for case in sys.argv[1:]}))
