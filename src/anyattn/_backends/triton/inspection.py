"""Compiles a problem's kernels for a GPU that need not be here, and reports what they use."""

from __future__ import annotations

import dataclasses
import re
import subprocess
import tempfile
from typing import Any

import torch
import triton

from anyattn._backends.protocol import Gradients, KernelReport, Residuals, Tiles
from anyattn._backends.triton.devices import Gpu
from anyattn._backends.triton.execution import TritonPlan
from anyattn._backends.triton.kernels import backward, forward
from anyattn._backends.triton.launch import Launch, build, refusing_what_overflows
from anyattn._backends.triton.records import View
from anyattn._backends.triton.staging import Stage
from anyattn._core.arrays import Array, Form
from anyattn._core.dtypes import INT64
from anyattn._core.errors import UnsupportedError
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments

_INSTRUCTIONS = r"wgmma\.mma_async|tcgen05\.mma|mma\.sync|v_mfma|v_wmma|cp\.async\.bulk\.tensor"


class _EmptyStage(Stage):
    def scratch(self, form: Form) -> View:
        return self.view(_stand_in(form))


def _stand_in(form: Form) -> Array:
    """Aligned, and with no memory: a kernel's code depends on nothing else of an array."""
    return Array(form, 0, torch.empty(0, dtype=getattr(torch, form.dtype.name)))


def report(problem: Problem, tiles: Tiles, gpu: Gpu) -> KernelReport:
    """The kernel that does most of the work. Its plan has a line for each of the pass's others."""
    if 0 in (*problem.out.shape, problem.keys):
        raise UnsupportedError('the "triton" back end inspects no call on empty arrays')
    shapes = {"block_table": problem.options.block_table, "kv_lengths": (problem.batch,)}
    integers = {name: Form.contiguous(INT64, shapes[name]) for name in problem.integers}
    inputs = Arguments(**{name: _stand_in(it) for name, it in (problem.forms | integers).items()})
    plan = TritonPlan(problem, tiles, gpu)
    planned = {it.kernel.__name__: it for it in launches(plan, inputs)}
    with refusing_what_overflows(gpu):
        found = {name: report_on(it, gpu) for name, it in planned.items()}
    main = found.pop((backward.key_gradients if problem.training else forward.attend).__name__)
    spec = planned[main.kernel].arguments[-1]
    blocks = f"block_q {spec.block_q}, block_kv {spec.block_kv}"
    others = {
        f"with {name}": f"{it.registers} registers, {it.spills} spilled, {it.shared_bytes} B shared"
        for name, it in found.items()
    }
    return dataclasses.replace(main, plan={"tiles": blocks, **main.plan, **others})


def launches(plan: TritonPlan, inputs: Arguments) -> list[Launch]:
    """Those of the forward pass, or for a training problem those of the backward one."""
    problem = plan.problem
    gradients = Gradients(_stand_in(problem.q), _stand_in(problem.k), _stand_in(problem.v))
    stage = _EmptyStage(problem, inputs, gradients if problem.training else None)
    if not problem.training:
        lse = _stand_in(plan.lse_form) if problem.lse_shape else None
        results = plan.results(stage, _stand_in(problem.out), lse, None)
        return list(plan.launches(stage, inputs, results))
    out = _stand_in(problem.out)
    residuals = Residuals(out, _stand_in(plan.stats_form), out, None)
    return list(plan.backward_launches(stage, inputs, residuals, gradients))


def report_on(launch: Launch, gpu: Gpu) -> KernelReport:
    kernel = build(launch, gpu)
    code = {"triton": launch.kernel.src, "ttgir": kernel.asm["ttgir"]}
    if gpu.platform == "hip":
        usage = code["assembly"] = kernel.asm["amdgcn"]
        patterns, unit = (r"\.vgpr_count:\s*(\d+)", r"\.vgpr_spill_count:\s*(\d+)"), "registers"
    else:
        tools = triton.knobs.nvidia
        code["ptx"] = kernel.asm["ptx"]
        code["assembly"] = _read_binary(kernel, tools.nvdisasm.path, "-c")
        usage = _read_binary(kernel, tools.cuobjdump.path, "-res-usage")
        patterns, unit = (r"REG:(\d+)", r"STACK:(\d+)"), "bytes of each thread's stack"
    registers, spills = (int(re.findall(pattern, usage)[0]) for pattern in patterns)
    instructions = sorted(set(re.findall(_INSTRUCTIONS, code.get("ptx", usage))))
    return KernelReport(
        backend="triton",
        target=str(gpu),
        kernel=launch.kernel.__name__,
        plan={
            "warps": str(launch.warps),
            "stages": f"{kernel.metadata.num_stages} of {launch.stages} planned",
            "programs": " x ".join(map(str, launch.programs[:2])),
            "instructions": ", ".join(instructions) or "no matrix instructions",
            "shared limit": f"{gpu.shared_bytes} B",
            "spills in": unit,
        },
        registers=registers,
        spills=spills,
        shared_bytes=kernel.metadata.shared,
        code=code,
    )


def _read_binary(kernel: Any, tool: str, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool, option, file.name], text=True)
