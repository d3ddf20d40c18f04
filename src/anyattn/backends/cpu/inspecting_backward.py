"""Builds a problem's backward kernel for any processor."""

from __future__ import annotations

from anyattn.arrays import Array
from anyattn.backends.cpu import planner
from anyattn.backends.cpu.inspecting import _VECTOR_REGISTER, blocks_in
from anyattn.backends.protocol import Gradients, KernelReport, Results, Tiles
from anyattn.codegen.compiler import listings
from anyattn.codegen.named_targets import named_target
from anyattn.problem.model import Problem


def inspect(problem: Problem, tiles: Tiles, target: str | None) -> KernelReport:
    processor, like_out = named_target(target), Array(problem.out, 0, None)
    results, gradients = Results(like_out, like_out, like_out, None), Gradients(*[like_out] * 3)
    choice = planner.choose_backward(problem, tiles, processor, results, gradients)
    ir, assembly = listings(choice.program, processor)
    return KernelReport(
        backend="cpu",
        target=f"{processor}, {processor.triple}",
        kernel=choice.kernel,
        plan={
            "tiles": f"block_q {choice.tiles.block_q}, block_kv {choice.tiles.block_kv}",
            **choice.details,
            "spills in": "vector stores to the stack inside loops",
        },
        registers=len(set(_VECTOR_REGISTER.findall(assembly))),
        spills=sum(it.vector_traffic("Spill") for it in blocks_in(assembly) if it.in_loop),
        code={"llvm": ir, "assembly": assembly},
    )
