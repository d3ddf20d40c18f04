"""A kernel described for a target that need not be present."""

from __future__ import annotations

from anyattn._backends.protocol import KernelReport, Tiles
from anyattn._backends.webgpu import kernels, planner
from anyattn._backends.webgpu.expressions import table_name
from anyattn._backends.webgpu.operands import MASKS, VECTORS, storage_of, table_storage
from anyattn._backends.webgpu.targets import Target
from anyattn._problem.model import Problem


def report(problem: Problem, tiles: Tiles, target: Target) -> KernelReport:
    """Registers and spills are the driver's choice, which WebGPU does not tell."""
    tiling, expressions = planner.choose(problem, tiles, target), kernels.expressions_of(problem)
    storage = {name: storage_of(name, form) for name, form in kernels.forms_of(problem).items()}
    widths = [f"{name} {storage[name].width}" for name in storage if name in (*VECTORS, *MASKS)]
    for role, expression in expressions.items():
        for slot, table in enumerate(expression.tables):
            storage[table_name(role, slot)] = table_storage(table.dtype, "cpu", wide=False)
    attend = kernels.attention_kernel(problem, tiling, target, storage, expressions, wide=False)
    finish = kernels.finishing_kernel(problem.value_size, *map(storage.get, kernels.FINISHING))
    return KernelReport(
        backend="webgpu",
        target=target.name,
        kernel=tiling.kernel,
        plan={
            "tiles": f"block_q {tiling.block_q}, block_kv {tiling.block_kv}",
            "threads": str(tiling.threads),
            **details(tiling, target),
            "vector widths": ", ".join(widths),
        },
        shared_bytes=tiling.workgroup_bytes,
        code={"wgsl": attend.source, "wgsl-finish": finish.source},
    )


def details(tiling: planner.Tiling, target: Target) -> dict[str, str]:
    halves = [name for name, x in (("q", tiling.q_in_float16), ("k, v", tiling.kv_in_float16)) if x]
    means = "subgroups, if they are that wide" if target.subgroups else "workgroup storage"
    return {
        "storage": f"{tiling.workgroup_bytes:,} of a workgroup's {target.workgroup_bytes:,} bytes",
        "float16 tiles": ", ".join(halves) or "none",
        "reductions": f"over {tiling.lanes} lanes, through {means}",
    }
