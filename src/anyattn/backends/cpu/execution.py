"""A planned call on the CPU: its jobs, ready to take the addresses of some data."""

from __future__ import annotations

import numpy as np

from anyattn.arrays import Array, Form
from anyattn.backends.cpu import arguments, mask_scan, planner
from anyattn.backends.protocol import Explanation, Tiles
from anyattn.codegen.target import Target
from anyattn.problem.model import Inputs, Problem
from anyattn.problem.visibility import hidden_share, reach
from anyattn.runtime.job import Job


class CpuPlan:
    def __init__(self, problem: Problem, tiles: Tiles, target: Target) -> None:
        self.problem, self.target = problem, target
        self.choice = choice = planner.choose(problem, tiles, target)
        self._is_empty = 0 in problem.out.shape
        self._scan: tuple[Job, tuple[int, ...]] | None = None
        spans = None
        if problem.mask:
            spans = mask_scan.spans_form(problem.mask)
            access = planner.access_of(problem.mask)
            self._scan = mask_scan.scan_job(problem.mask, access, target), spans.shape
        left, right = reach(problem)
        fixed = {
            "kv_heads": problem.kv_heads,
            "group": problem.group,
            "queries": problem.queries,
            "keys": problem.keys,
            "left": left,
            "right": right,
            "scale": problem.scale,
            "units_per_head": choice.work.units // max(1, problem.batch * problem.kv_heads),
            "unit_size": choice.unit_size,
        }
        lse = Form.contiguous(problem.sum_dtype, (*problem.q.shape[:3], 1))
        for tensor, form in {**self._tensors(), "lse": lse, "spans": spans}.items():
            fixed |= arguments.strides(tensor, form)
        packed = arguments.FIXED.pack(fixed)
        self.job = Job(choice.program, target, choice.work, arguments.PER_CALL, packed)

    def run(self, inputs: Inputs, out: Array, lse: Array | None) -> None:
        if self._is_empty:
            return
        q, k, v, mask, kv_lengths, q_offsets = inputs
        spans = None
        if self._scan and mask:
            scan, shape = self._scan
            spans = np.empty(shape, np.int64)
            scan.run((mask, spans), mask.address, spans.ctypes.data)
        self.job.run(
            (inputs, out, lse, spans),
            q.address,
            k.address,
            v.address,
            out.address,
            lse.address if lse else 0,
            mask.address if mask else 0,
            0 if spans is None else spans.ctypes.data,
            0 if kv_lengths is None else kv_lengths.ctypes.data,
            0 if q_offsets is None else q_offsets.ctypes.data,
        )

    def explain(self, inputs: Inputs) -> Explanation:
        problem, choice = self.problem, self.choice
        spec = choice.program.spec
        skip_queries = max(1, choice.skip_rows // problem.group)
        return Explanation(
            backend="cpu",
            kernel=choice.kernel,
            target=str(self.target),
            threads=self.job.workers(),
            tiles=choice.tiles,
            vector_widths={
                name: form.vector_width(spec.lanes)
                for name, form in self._tensors().items()
                if form
            },
            skipped=hidden_share(problem, inputs, skip_queries, spec.block_kv),
            details=choice.details,
        )

    def _tensors(self) -> dict[str, Form | None]:
        problem = self.problem
        return {name: getattr(problem, name) for name in ("q", "k", "v", "mask", "out")}
