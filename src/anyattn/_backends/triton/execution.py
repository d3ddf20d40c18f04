"""A planned call on a GPU."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import torch

from anyattn._backends.protocol import Explanation, Gradients, Replay, Residuals, Tiles
from anyattn._backends.sizes import ceil_div, round_up
from anyattn._backends.triton import planner, recording
from anyattn._backends.triton.devices import Gpu
from anyattn._backends.triton.kernels import backward, block_mask, forward
from anyattn._backends.triton.launch import Launch, start
from anyattn._backends.triton.records import STRETCHES, Arrays, Flow, Results, Spec, Vectors
from anyattn._backends.triton.staging import Stage, descriptor
from anyattn._core.arrays import Array, Form
from anyattn._core.dtypes import BOOL, FLOAT32, INT32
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
        self._start(self.launches(stage, inputs, self.results(stage, out, lse, stats)))
        stage.raise_any_fault()

    def record(self, inputs: Arguments, names: Sequence[str], grows: bool) -> Replay | None:
        with torch.cuda.device(self._index):
            return recording.record(self, inputs, names, grows)

    def results(self, stage: Stage, out: Array, lse: Array | None, stats: Array | None) -> Results:
        return Results(
            stage.vectors(out, self.problem.out),
            lse and stage.view(lse, self.lse_form),
            stats and stage.view(stats, self.stats_form),
        )

    def launches(self, stage: Stage, inputs: Arguments, results: Results) -> Iterator[Launch]:
        problem, (shape, spec, grid) = self.problem, self.choice
        tiles: tuple[Any, Any] = (None, None)
        if shape.descriptors:
            tiles = (
                descriptor(inputs.k, problem.k, spec.block_kv, spec.head_block),
                descriptor(inputs.v, problem.v, spec.block_kv, spec.value_block),
            )
        arrays = yield from self._with_packed_mask(stage)
        arrays = yield from self._with_block_mask(stage, arrays, self.choice, by_keys=False)
        if planner.may_split(problem):
            results = self._with_parts(stage, results)
        yield Launch(
            forward.attend,
            (grid.lanes * grid.blocks, grid.splits, 1),
            (arrays, results, *tiles, self._sizes, grid, stage.with_expressions(spec)),
            shape.warps,
            shape.stages,
            _fuses(spec),
        )
        if grid.splits > 1:
            joining = spec._replace(block_kv=planner.MOST_SPLITS)
            programs = (math.prod(problem.out.shape[:3]), 1, 1)
            arguments = (results, self._sizes, grid, joining)
            warps = 4 if spec.value_block <= 128 else 16
            yield Launch(forward.join_splits, programs, arguments, warps, stages=1)
        if problem.options.q_lengths:  # Last, since joining writes every row.
            programs = (grid.lanes * grid.blocks, 1, 1)
            filling = (arrays, results, self._sizes, grid, spec)
            yield Launch(forward.fill_padding, programs, filling, warps=4, stages=1)

    def _with_parts(self, stage: Stage, results: Results) -> Results:
        """The kernel takes them whatever the number of splits, and with one writes none."""
        splits, (entries, *rows, size) = self.choice.grid.splits, self.problem.out.shape
        parts, stats = (
            Form.contiguous(FLOAT32, (splits * entries, *rows, width)) for width in (size, 2)
        )
        make = stage.scratch if splits > 1 else stage.unused
        return results._replace(parts=Vectors._make(make(parts)), part_stats=make(stats))

    def backward(self, inputs: Arguments, residuals: Residuals, gradients: Gradients) -> None:
        if 0 not in self.problem.out.shape:
            stage = Stage(self.problem, inputs, gradients)
            self._start(self.backward_launches(stage, inputs, residuals, gradients))

    def backward_launches(
        self, stage: Stage, inputs: Arguments, residuals: Residuals, gradients: Gradients
    ) -> Iterator[Launch]:
        problem, upstream = self.problem, residuals.grad_out
        entries, heads, tokens, _ = problem.q.shape
        terms = Form.contiguous(
            FLOAT32, (entries, heads, len(backward.Terms._fields), round_up(tokens, 16))
        )
        out, stats, _, grad_lse = residuals
        flow = Flow(
            stage.vectors(out),
            stage.view(stats),
            stage.vectors(upstream),
            grad_lse and stage.view(grad_lse),
            stage.vectors(gradients.q),
            stage.vectors(gradients.k),
            stage.vectors(gradients.v),
            gradients.mask and stage.view(gradients.mask),
            gradients.bias and stage.view(gradients.bias),
            gradients.sinks and stage.view(gradients.sinks),
            Vectors._make(stage.scratch(terms)),
        )
        packed = yield from self._with_packed_mask(stage)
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
                    stage, packed, choice, kernel is backward.key_gradients
                )
                arguments = (arrays, flow, *tiles, self._sizes, grid, stage.with_expressions(spec))
                yield Launch(
                    kernel, (programs, 1, 1), arguments, shape.warps, shape.stages, _fuses(spec)
                )

    def _with_packed_mask(self, stage: Stage) -> Generator[Launch, None, Arrays]:
        if not planner.packs_mask(self.problem):
            return stage.arrays
        mask = self.problem.options.mask
        distinct, keys = mask.without_repeats().shape[:3], mask.shape[3]
        words = round_up(keys, block_mask.KEYS_PACKED_AT_ONCE.value) // 32
        bits = stage.scratch(_shared(Form.contiguous(INT32, (*distinct, words))))
        programs = (ceil_div(math.prod(distinct), block_mask.ROWS_PACKED_AT_ONCE.value), 1, 1)
        yield Launch(
            block_mask.pack_mask, programs, (stage.arrays.mask, bits, *distinct, keys), 4, 1
        )
        return stage.arrays._replace(mask=bits)

    def _with_block_mask(
        self, stage: Stage, arrays: Arrays, choice: planner.Choice, by_keys: bool
    ) -> Generator[Launch, None, Arrays]:
        """Returns the arrays for the chosen kernel, with what the masks hide from its blocks."""
        problem, (_, spec, grid) = self.problem, choice
        if not planner.has_block_mask(problem):
            return arrays
        entries = (problem.k if by_keys else problem.q).shape[0]
        heads = problem.heads // spec.fold if planner.masks_differ_by_head(problem) else 1
        form = _shared(Form.contiguous(BOOL, (entries, heads, grid.blocks, STRETCHES)))
        if not grid.stretches:
            return arrays._replace(block_mask=stage.unused(form))
        arrays = arrays._replace(block_mask=stage.scratch(form))
        scanned = arrays if planner.block_mask_reads_bias(problem) else arrays._replace(bias=None)
        grid = grid._replace(lanes=entries * heads, bundle=1)
        yield Launch(
            block_mask.block_mask_for_keys if by_keys else block_mask.block_mask_for_rows,
            (grid.lanes * grid.blocks, grid.stretches, 1),
            (scanned, self._sizes, grid, stage.with_expressions(spec)),
            warps=choice.shape.warps,
            stages=1,
        )
        return arrays

    def _start(self, launches: Iterable[Launch]) -> None:
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self._start(launches)
        for launch in launches:
            start(launch, self.gpu, self._index)

    def explain(self, inputs: Arguments) -> Explanation:
        problem, (shape, spec, grid) = self.problem, self.choice
        tensors = {"q": problem.q, "k": problem.k, "v": problem.v, **problem.masks}
        queries = max(spec.block_q // spec.fold, 1)
        return Explanation(
            backend="triton",
            kernel="split keys" if grid.splits > 1 else "whole rows",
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
                if grid.stretches
                else "position",
            },
        )


def _fuses(spec: Spec) -> bool:
    """Fused into the subtraction of `row_max`, a scale would leave its rounding error there."""
    return spec.raw_scores


def _shared(form: Form) -> Form:
    """An axis of one entry serves every index: all heads, or all packed sequences."""
    shared = [step * (n > 1) for n, step in zip(form.shape[:2], form.strides, strict=False)]
    return form._replace(strides=(*shared, *form.strides[2:]))


def _vector_width(form: Form) -> int:
    return form.vector_width(max(math.gcd(16, *form.strides[:-1]) // form.dtype.size, 1))
