"""Builds a problem's kernel for any processor, and reads its use of registers from the assembly."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from anyattn._backends.cpu import planner
from anyattn._backends.cpu.mma import suitable_mmas
from anyattn._backends.protocol import KernelReport, Tiles
from anyattn._jit.compiler import listings
from anyattn._jit.named_targets import named_target
from anyattn._jit.target import Target
from anyattn._problem.model import Problem

_VECTOR_REGISTER = re.compile(r"(?:%[xyz]mm|[\s{][vqdsz])(\d+)\b")
_FUNCTION = re.compile(r"^\S+:\s+(?:#+|//|;) @(\w+)$", re.MULTILINE)
_BLOCK = re.compile(r"^(?:\.?LBB\d+_\d+:|(?:#+|//|;) %bb\.\d+:)", re.MULTILINE)
_LABEL = re.compile(r"BB\d+_\d+")


class Block(NamedTuple):
    """A run of instructions with no label inside it."""

    function: str
    text: str
    in_loop: bool
    in_innermost_loop: bool

    def vector_traffic(self, kind: str) -> int:
        """Counts the instructions on vector registers that LLVM marks as "Spill" or "Reload"."""
        lines = self.text.splitlines()
        return sum(line.endswith(kind) and bool(_VECTOR_REGISTER.search(line)) for line in lines)


def inspect(problem: Problem, tiles: Tiles, target: str | None) -> KernelReport:
    """Spills outside loops are left out: they are mostly registers saved for the caller."""
    processor = named_target(target)
    choice = _choice(problem, tiles, processor)
    ir, assembly = listings(choice.program, processor)
    blocks = list(blocks_in(assembly))
    products = [it for it in blocks if it.in_innermost_loop and "multiply_" in it.function]
    registers = {number for it in blocks for number in _VECTOR_REGISTER.findall(it.text)}
    return KernelReport(
        backend="cpu",
        target=f"{processor}, {processor.triple}",
        kernel=choice.kernel,
        plan={
            "tiles": f"block_q {choice.tiles.block_q}, block_kv {choice.tiles.block_kv}",
            **choice.details,
            "vector registers": f"{processor.registers} of {8 * processor.vector_bytes} bits",
            "spills in": "vector stores to the stack inside loops",
            "spills in the products' inner loops": str(
                sum(it.vector_traffic("Spill") for it in products)
            ),
        },
        registers=len(registers),
        spills=sum(it.vector_traffic("Spill") for it in blocks if it.in_loop),
        code={"llvm": ir, "assembly": assembly},
    )


def _choice(problem: Problem, tiles: Tiles, target: Target) -> planner.Choice:
    upstream = None
    if problem.training:
        like_out = planner.access_of(problem.out)
        upstream = planner.Upstream(like_out, like_out, None, (), False)
    spec = planner.spec_of(problem, target, next(suitable_mmas(problem, target)))
    return planner.choose(spec, problem.queries, problem.group, tiles, target, upstream)


def blocks_in(assembly: str) -> Iterator[Block]:
    """Reads the second of `listings`."""
    parts = _FUNCTION.split(assembly)
    for function, code in zip(parts[1::2], parts[2::2], strict=True):
        starts = [match.start() for match in _BLOCK.finditer(code)]
        texts = [code[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
        innermost = {_LABEL.findall(it)[0] for it in texts if "Inner Loop Header" in it}
        for text in texts:
            member = re.search(r"in Loop: Header=(\w+)", text)
            is_innermost = member[1] in innermost if member else "Inner Loop Header" in text
            yield Block(function, text, bool(member) or "Loop Header" in text, is_innermost)
