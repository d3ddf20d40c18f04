"""The prefill kernel's entry point."""

from __future__ import annotations

from dataclasses import dataclass

from anyattn.backends.cpu.addressing import Segment, segment_of
from anyattn.backends.cpu.arguments import attention_job
from anyattn.backends.cpu.prefill.block import Block
from anyattn.backends.cpu.prefill.layout import Layout, PrefillSpec
from anyattn.backends.cpu.prefill.steps import Steps
from anyattn.codegen.ir import Value, minimum
from anyattn.runtime.worker import claimed_units, define_worker


@dataclass(frozen=True)
class PrefillProgram:
    """A unit of work is `unit_size` rows of one group of heads."""

    spec: PrefillSpec

    def emit(self) -> None:
        define_worker(self._work)

    def _work(self, address: Value, scratch: Value) -> None:
        job = attention_job(address)

        def segment(unit: Value) -> Segment:
            return segment_of(self.spec, job, unit)

        with claimed_units(job, lambda unit: segment(unit)[1:]) as (first, count):
            own = segment(first)
            steps = Steps(Layout(self.spec), address, scratch, own.group)
            block = Block(steps, own.stop - first - count, own.stop - first)
            block.attend(segment(minimum(first + count, job.units - 1)).group)
