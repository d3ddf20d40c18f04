"""The decode kernel's loops over splits, key tiles and passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anyattn.backends.cpu.addressing import HeadGroup, segment_of
from anyattn.backends.cpu.arguments import attention_job
from anyattn.backends.cpu.decode import arithmetic, variants
from anyattn.backends.cpu.decode.layout import DecodeSpec, Layout, Partials, Scratch
from anyattn.backends.cpu.decode.passes import Pass, locate_keys
from anyattn.backends.cpu.decode.task import Task
from anyattn.backends.cpu.expressions.blocks import Verdict, box_of_rows, classify
from anyattn.codegen.flow import Variable, loop, repeat, subroutine, when
from anyattn.codegen.ir import I1, Value, constant, maximum, minimum
from anyattn.runtime.worker import claimed_units, define_worker


@dataclass(frozen=True)
class DecodeProgram:
    """A unit of work is one split: `unit_size` keys of `task_heads` groups of heads."""

    spec: DecodeSpec

    def emit(self) -> None:
        define_worker(self._work)

    def _work(self, address: Value, scratch: Value) -> None:
        job = attention_job(address)
        with claimed_units(job, lambda unit: segment_of(self.spec, job, unit)[1:]) as (
            first,
            count,
        ):
            segment = segment_of(self.spec, job, first)
            task = Task(Layout(self.spec), job, scratch, segment)
            task.load_queries()
            with loop(first - segment.start, first - segment.start + count) as split:
                _attend_split(task, split)
            with when(task.finishes_segment(count)):
                task.merge()


def _attend_split(task: Task, split: Value) -> None:
    """A zero weight lets a hidden NaN through, so a result that is not finite is redone."""
    partials, size, block = task.partials(split), task.job.unit_size, task.spec.block_kv
    start, stop = task.scratch.rows.visible_part(split * size, (split + 1) * size)
    careful = Variable(0)
    with when(start < stop), repeat() as attempts:
        task.clear(partials)
        attempts.only_while(_classify(task, start, stop).shows_any)
        with loop(start - start % block, stop, block) as tile:
            keys = (maximum(tile, start), minimum(tile + block, stop))
            verdict = _classify(task, *keys)
            with when(verdict.shows_any):
                if task.spec.is_paged:
                    locate_keys(task.group, task.scratch, tile)
                with loop(0, task.job.task_heads) as head:
                    first_slot = head * task.head_slots
                    with loop(first_slot, first_slot + task.head_slots, task.spec.pass_rows) as row:
                        state = (task.group, task.scratch, partials.from_row(row))
                        step = Pass(*state, head, row, tile, *keys)
                        _attend_pass(step, ~verdict.shows_all, careful.value.differs(0))
        attempts.only_while(careful.value.equals(0) & task.has_faults(partials))
        careful.set(1)


def _classify(task: Task, start: Value, stop: Value) -> Verdict:
    if not task.spec.mask_mod:
        return Verdict(constant(I1, 1), constant(I1, 1))
    rows = box_of_rows(task.group, 0, task.group.rows, task.job.task_heads)
    return classify(task.group, rows, start, stop)


def _attend_pass(step: Pass, needs_mask_mod: Value, careful: Value) -> None:
    spec, shows = step.spec, step.scratch.mask_shows_keys
    reads_masks = step.scratch.rows.summary.irregular.differs(0)
    shows.put(0, 1)
    if spec.masks:
        with when(reads_masks):
            _call(variants.read_masks, step)
    if spec.mask_mod:
        with when(needs_mask_mod):
            with when(~reads_masks):
                variants.clear_addends(step)
            _call(variants.apply_mask_mod, step)
    with when(shows.get(0).differs(0)):
        _call(arithmetic.multiply_keys, step)
        if spec.scale_of("k"):
            _call(variants.scale_scores, step)
        if spec.adjustment:
            _call(variants.adjust_scores, step)
        if spec.masks or spec.mask_mod:
            with when(reads_masks | needs_mask_mod):
                variants.add_addends(step)
        if spec.score_mod:
            _call(variants.apply_score_mod, step)
        _call(arithmetic.weigh_scores, step)
        if spec.scale_of("v"):
            _call(variants.scale_weights, step)
        with when(~careful):
            _call(arithmetic.multiply_values, step)
        with when(careful):
            _call(arithmetic.multiply_values_carefully, step)


def _call(function: Callable[[Pass], None], step: Pass) -> None:
    layout = step.scratch.layout

    def body(job: Value, scratch: Value, group: Value, partials: Value, *rest: Value) -> None:
        heads = HeadGroup(layout.spec, attention_job(job), group)
        function(Pass(heads, Scratch(layout, scratch), Partials(layout, partials), *rest))

    state = (step.group.job.address, step.scratch.address, step.group.number, step.partials.address)
    subroutine(function.__name__, body, *state, *step[3:])
