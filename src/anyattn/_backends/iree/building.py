"""Tunes and compiles a module for a target, and reads what its kernel uses."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from anyattn._backends.iree.compiler import TIME_LIMIT, Compiled, CompileError, compile_source
from anyattn._backends.iree.execution import IreePlan
from anyattn._backends.iree.module import Writer
from anyattn._backends.iree.signature import Signature
from anyattn._backends.iree.targets import Target, find_target
from anyattn._backends.iree.tuning import Lowering, TuningSpec, choose
from anyattn._backends.protocol import KernelReport, Tiles
from anyattn._core.dtypes import BOOL
from anyattn._core.errors import UnsupportedError
from anyattn._problem.model import Problem
from anyattn._problem.options import Kind

_LISTINGS = {"cpu": ("assembly", ".s"), "amd": ("amdgcn", ".rocmasm"), "nvidia": ("ptx", ".ptx")}


class Draft(NamedTuple):
    source: str
    lowering: Lowering | None
    """None where IREE chooses."""

    def flags(self, target: Target) -> tuple[str, ...]:
        return self.lowering.flags if self.lowering else target.flags


def draft(signature: Signature, target: Target | None, tuning: TuningSpec | None) -> Draft:
    element = signature.op_element(target)
    lowering = choose(tuning, target, element, signature.loop_sizes) if target and tuning else None
    return Draft(Writer(signature, element, lowering).write(), lowering)


def build(
    module: Draft, target: Target, time_limit: float = TIME_LIMIT, kernel: str = "attention"
) -> tuple[Compiled, KernelReport]:
    flags = module.flags(target)
    compiled = compile_source(module.source, flags, time_limit=time_limit, listings=True)
    language, suffix = _LISTINGS[target.family]
    listing = compiled.listings.get(suffix, "")
    choices = module.lowering.spec.given() if module.lowering else {"tuning": "IREE's own"}
    plan = {name: str(value) for name, value in choices.items()}
    figures = {}
    if target.family == "amd":
        figures = _amd_figures(listing)
        plan["spills in"] = "vector registers"
    elif target.family == "nvidia":
        figures = _nvidia_figures(module.source, target, time_limit)
    code = {"mlir": module.source, language: listing}
    return compiled, KernelReport(
        backend="iree", target=target.name, kernel=kernel, plan=plan, code=code, **figures
    )


def _amd_figures(listing: str) -> dict[str, int]:
    """The listing also has the small kernels that pad and convert."""
    fields = {
        "registers": "vgpr_count",
        "spills": "vgpr_spill_count",
        "shared_bytes": "group_segment_fixed_size",
    }
    for metadata in re.findall(r"amdhsa\.kernels:.*?\.end_amdgpu_metadata", listing, re.DOTALL):
        for kernel in re.split(r"^  - ", metadata, flags=re.MULTILINE):
            entries = dict(re.findall(r"^ {4}\.(\w+): +(\S+)$", kernel, re.MULTILINE))
            if "attention" in entries.get("name", ""):
                return {name: int(entries[key]) for name, key in fields.items() if key in entries}
    return {}


def _nvidia_figures(source: str, target: Target, time_limit: float) -> dict[str, int]:
    """PTX leaves registers to the driver, and the size of shared memory to the launch."""
    flags = (*target.flags, "--compile-to=executable-targets")
    launches = compile_source(source, flags, time_limit=time_limit).output.decode()
    sizes = re.findall(r"workgroup_local_memory = (\d+)", launches)
    return {"shared_bytes": max(map(int, sizes))} if sizes else {}


def report_on(problem: Problem, tiles: Tiles, name: str | None) -> KernelReport:
    target = find_target("cpu" if name is None else name)
    try:
        if target.family != "cpu":
            tuning = TuningSpec(block_q=tiles.block_q, block_kv=tiles.block_kv)
            return build(draft(signature_of(problem), target, tuning), target)[1]
        plan = IreePlan(problem, tiles)
        module = Draft(plan.specs[-1].source(target), plan.specs[-1].lowering(target))
        report = build(module, target, kernel="online_attention")[1]
    except CompileError as error:
        raise error.kept_in_a_temporary_file() from None
    registers = f"{report.plan['block_q']} rows x {report.plan['block_kv']} keys"
    tiling = {"tiles": f"block_q {plan.block_q}, block_kv {plan.block_kv}", "one step": registers}
    return replace(report, plan=tiling)


def signature_of(problem: Problem) -> Signature:
    mask, scales = problem.options.mask, problem.used(Kind.SCALE)
    is_plain = set(problem.uses) <= {"scale", "causal", "mask", "return_lse", *scales}
    if not is_plain or not problem.q.dtype == problem.k.dtype == problem.v.dtype:
        raise UnsupportedError("an IREE module takes one dtype, and causal, a mask and scales only")
    by_batch, by_head = problem.masks["mask"].without_repeats().shape[:2] if mask else (1, 1)
    return Signature(
        batch=problem.batch, heads=problem.heads, kv_heads=problem.kv_heads,
        queries=problem.queries, keys=problem.keys, head_size=problem.head_size,
        value_size=problem.value_size, dtype=problem.q.dtype, scale=problem.scale,
        causal=problem.causal, mask=mask and ("bool" if mask.dtype == BOOL else "additive"),
        mask_axes="bhqk" if by_head > 1 else "bqk" if by_batch > 1 else "qk",
        qkv_scales=bool(scales),
    )  # fmt: skip
