"""The decode kernel's loops over splits, key tiles and passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anyattn._backends.cpu import abi
from anyattn._backends.cpu.abi import attention_job, define_kernel
from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.decode import arithmetic, variants
from anyattn._backends.cpu.decode.layout import DecodeSpec, Layout, Partials, Scratch
from anyattn._backends.cpu.decode.passes import Pass, locate_keys
from anyattn._backends.cpu.decode.task import Task
from anyattn._jit.flow import Variable, loop, repeat, subroutine, when
from anyattn._jit.ir import Value, maximum, minimum


@dataclass(frozen=True)
class DecodeProgram:
    """A unit of work is one split of the keys, for `task_heads` groups of heads."""

    spec: DecodeSpec

    def emit(self) -> None:
        define_kernel(self._run, self._merge)

    def _run(self, given: abi.Task) -> None:
        task = Task(Layout(self.spec), given.job, given.scratch, given.group, given.partials)
        task.describe_rows()
        task.load_queries()
        first = task.group.sequence.first_split + given.first_unit
        with loop(first, first + given.unit_count) as split:
            _attend_split(task, split)
        with when(task.group.sequence.splits.equals(1)):
            subroutine(
                "merge_rows",
                self._merge_rows,
                given.job,
                given.scratch,
                given.group,
                given.partials,
            )

    def _merge(self, *state: Value) -> None:
        Task(Layout(self.spec), *state).describe_rows()
        subroutine("merge_rows", self._merge_rows, *state)

    def _merge_rows(self, *state: Value) -> None:
        Task(Layout(self.spec), *state).merge()


def _attend_split(task: Task, split: Value) -> None:
    """A zero weight lets a hidden NaN through, so a result that is not finite is redone."""
    partials, block = task.partials(split), task.spec.block_kv
    start, stop = task.keys_of(split)
    careful = Variable(0)
    with task.if_shown(split), repeat() as attempts:
        task.clear(partials)
        with loop(start - start % block, stop, block) as tile:
            keys = (maximum(tile, start), minimum(tile + block, stop))
            verdict = task.classify(*keys)
            with when(verdict.shows_any):
                if task.spec.is_paged:
                    locate_keys(task.group, task.scratch, tile)
                with loop(0, task.heads) as head:
                    first_slot = head * task.head_slots
                    with loop(first_slot, first_slot + task.head_slots, task.spec.pass_rows) as row:
                        state = (task.group, task.scratch, partials.from_row(row))
                        step = Pass(*state, head, row, tile, *keys)
                        _attend_pass(step, ~verdict.shows_all, careful.value.differs(0))
        attempts.only_while(careful.value.equals(0) & task.has_faults(partials))
        careful.set(1)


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
