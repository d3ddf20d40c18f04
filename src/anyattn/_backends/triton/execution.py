"""A planned call on a GPU."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
import triton

from anyattn._backends.protocol import Explanation, Gradients, Residuals, Tiles
from anyattn._backends.sizes import ceil_div, round_up
from anyattn._backends.triton import planner
from anyattn._backends.triton.devices import INTERPRETER, Gpu
from anyattn._backends.triton.kernels import backward, block_mask, forward
from anyattn._backends.triton.launch import Launch, start
from anyattn._backends.triton.records import STRETCHES, Arrays, Flow, View
from anyattn._backends.triton.staging import Stage, descriptor
from anyattn._core.arrays import Array, Form
from anyattn._core.dtypes import BOOL, FLOAT32
from anyattn._core.errors import UnsupportedError
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.visibility import hidden_share, without_masks


class TritonPlan:
    def __init__(self, problem: Problem, tiles: Tiles, gpu: Gpu) -> None:
        self.problem, self.gpu = problem, gpu
        self.choice = planner.choose(problem, tiles, gpu)
        self._sizes = planner.sizes_of(problem)
        self._index = torch.device(problem.q.device).index
        self.lse_form, self.stats_form = (
            Form.contiguous(FLOAT32, (*problem.q.shape[:3], width), problem.q.device)
            for width in (1, 2)
        )
        self._backward = planner.choose_backward(problem, tiles, gpu) if problem.training else ()

    def run(
        self, inputs: Arguments, out: Array, lse: Array | None, stats: Array | None = None
    ) -> None:
        if 0 in self.problem.out.shape:
            return
        stage = Stage(self.problem, inputs)
        results = (
            stage.view(out, self.problem.out),
            lse and stage.view(lse, self.lse_form),
            stats and stage.view(stats, self.stats_form),
        )
        self._start(self.launches(stage, inputs, results))
        stage.raise_any_fault()

    def launches(
        self, stage: Stage, inputs: Arguments, results: tuple[View | None, ...]
    ) -> Iterator[Launch]:
        """`results` are the output, the log-sum-exp, and each row's maximum and sum."""
        problem, (shape, spec, grid) = self.problem, self.choice
        tiles: tuple[Any, Any] = (None, None)
        if shape.descriptors:
            tiles = (
                descriptor(inputs.k, problem.k, spec.block_kv, spec.head_block),
                descriptor(inputs.v, problem.v, spec.block_kv, spec.value_block),
            )
        arrays = yield from self._with_block_mask(stage, self.choice, by_keys=False)
        targets = results
        if spec.split:
            entries, *rows, size = problem.out.shape
            parts, stats = (
                stage.scratch(Form.contiguous(FLOAT32, (grid.splits * entries, *rows, width)))
                for width in (size, 2)
            )
            targets = (parts, None, stats)
        yield Launch(
            forward.attend,
            (grid.lanes * grid.blocks, grid.splits, 1),
            (arrays, *targets, *tiles, self._sizes, grid, stage.with_expressions(spec)),
            shape.warps,
            shape.stages,
            # Fused into the subtraction of row_max, a scale would leave its rounding error there.
            fuses=spec.raw_scores,
        )
        if spec.split:
            joining = spec._replace(block_kv=planner.block_for(grid.splits))
            programs = (math.prod(problem.out.shape[:3]), 1, 1)
            arguments = (parts, stats, *results[:2], self._sizes, grid, joining)
            yield Launch(forward.join_splits, programs, arguments, warps=4, stages=1)
        if problem.options.q_lengths:  # Last, since joining writes every row.
            programs = (grid.lanes * grid.blocks, 1, 1)
            filling = (arrays, *results, self._sizes, grid, spec)
            yield Launch(forward.fill_padding, programs, filling, warps=4, stages=1)

    def backward(self, inputs: Arguments, residuals: Residuals, gradients: Gradients) -> None:
        if 0 not in self.problem.out.shape:
            stage = Stage(self.problem, inputs, backward=True)
            self._start(self.backward_launches(stage, inputs, residuals, gradients))

    def backward_launches(
        self, stage: Stage, inputs: Arguments, residuals: Residuals, gradients: Gradients
    ) -> Iterator[Launch]:
        problem, upstream = self.problem, residuals.grad_out
        entries, heads, tokens, _ = problem.q.shape
        terms = Form.contiguous(FLOAT32, (entries, heads, 3, round_up(tokens, 16)))
        views = [array and stage.view(array) for array in (*residuals, *gradients[:6])]
        flow = Flow._make((*views, stage.scratch(terms), None))
        streamed = (
            (backward.query_gradients, (inputs.k, problem.k), (inputs.v, problem.v)),
            (backward.key_gradients, (inputs.q, problem.q), (upstream, upstream.form)),
        )
        for (kernel, first, second), choice in zip(streamed, self._backward, strict=True):
            shape, spec, grid = choice
            rows = spec.block_kv if kernel is backward.query_gradients else spec.block_q
            tiles = (
                descriptor(*first, rows, spec.head_block) if shape.descriptors else None,
                descriptor(*second, rows, spec.value_block) if shape.descriptors else None,
            )
            if programs := grid.lanes * grid.blocks:
                arrays = yield from self._with_block_mask(
                    stage, choice, kernel is backward.key_gradients
                )
                arguments = (arrays, flow, *tiles, self._sizes, grid, stage.with_expressions(spec))
                yield Launch(
                    kernel, (programs, 1, 1), arguments, shape.warps, shape.stages, spec.raw_scores
                )

    def _with_block_mask(
        self, stage: Stage, choice: planner.Choice, by_keys: bool
    ) -> Generator[Launch, None, Arrays]:
        """Returns the arrays for the chosen kernel, with what the masks hide from its blocks."""
        problem, (_, spec, grid) = self.problem, choice
        if not planner.has_block_mask(problem):
            return stage.arrays
        entries = (problem.k if by_keys else problem.q).shape[0]
        heads = problem.heads // spec.fold if planner.masks_differ_by_head(problem) else 1
        form = Form.contiguous(BOOL, (entries, heads, grid.blocks, STRETCHES))
        # An axis of one entry serves every index: all heads, or all packed sequences.
        shared = [step * (n > 1) for n, step in zip(form.shape[:2], form.strides, strict=False)]
        kinds = stage.scratch(form._replace(strides=(*shared, *form.strides[2:])))
        arrays = stage.arrays._replace(block_mask=kinds)
        scanned = arrays if planner.block_mask_reads_bias(problem) else arrays._replace(bias=None)
        across = (problem.queries, spec.block_q) if by_keys else (problem.keys, spec.block_kv)
        grid = grid._replace(lanes=entries * heads, bundle=1)
        yield Launch(
            block_mask.block_mask_for_keys if by_keys else block_mask.block_mask_for_rows,
            (grid.lanes * grid.blocks, min(ceil_div(*across), STRETCHES), 1),
            (scanned, self._sizes, grid, stage.with_expressions(spec)),
            warps=choice.shape.warps,
            stages=1,
        )
        return arrays

    def _start(self, launches: Iterable[Launch]) -> None:
        if self.gpu is not INTERPRETER and torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self._start(launches)
        try:
            for launch in launches:
                start(launch, self.gpu, self._index)
        except triton.OutOfResources as error:
            raise UnsupportedError(
                f'the "triton" back end has no kernel for this call that fits {self.gpu}; '
                "pass smaller tiles"
            ) from error

    def explain(self, inputs: Arguments) -> Explanation:
        problem, (shape, spec, grid) = self.problem, self.choice
        tensors = {"q": problem.q, "k": problem.k, "v": problem.v, **problem.masks}
        queries = max(spec.block_q // spec.fold, 1)
        return Explanation(
            backend="triton",
            kernel="split keys" if spec.split else "whole rows",
            target=str(self.gpu),
            threads=shape.warps * self.gpu.warp_size,
            tiles=Tiles(shape.block_q, shape.block_kv),
            vector_widths={
                name: _vector_width(form) for name, form in (tensors | {"out": problem.out}).items()
            },
            skipped=hidden_share(problem, without_masks(inputs), queries, spec.block_kv),
            details={
                "programs": f"{grid.lanes * grid.blocks} x {grid.splits} splits of the keys",
                "heads folded": str(spec.fold),
                "products": f"q k in {spec.score_operands}, weights v in {spec.value_operands}",
                "loads": "tensor descriptors" if shape.descriptors else "pointers",
                "skips by": "position, and by mask (not counted below)"
                if planner.has_block_mask(problem)
                else "position",
            },
        )


def _vector_width(form: Form) -> int:
    return form.vector_width(max(math.gcd(16, *form.strides[:-1]) // form.dtype.size, 1))
