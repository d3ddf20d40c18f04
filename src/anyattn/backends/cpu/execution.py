"""A planned call on the CPU: its jobs, ready to take the addresses of some data."""

from __future__ import annotations

from anyattn.arrays import Array
from anyattn.backends.cpu import arguments, mask_scan, planner
from anyattn.backends.cpu.division import divide, key_splits
from anyattn.backends.cpu.marshalling import (
    ABSENT,
    OptionalArrays,
    Sequence,
    pack_gradients,
    pack_shape,
    sequence_table,
    sequences_of,
)
from anyattn.backends.cpu.planner import Choice
from anyattn.backends.padding import fill_padding
from anyattn.backends.protocol import Explanation, Gradients, Results, Tiles
from anyattn.codegen.target import Target
from anyattn.problem.model import NO_EXTRAS, Inputs, Problem
from anyattn.problem.visibility import hidden_share
from anyattn.runtime.job import Job


class CpuPlan:
    """In a ragged batch, each sequence goes to the kernel that a call on it alone would use.

    A dense batch with `q_lengths` counts as ragged.
    """

    def __init__(self, problem: Problem, tiles: Tiles, target: Target) -> None:
        self.problem, self.target, self._tiles = problem, target, tiles
        self._is_empty = 0 in problem.out.shape
        self._shape = pack_shape(problem, {})
        self._scans = {
            name: mask_scan.scan_job(form, planner.access_of(form), target)
            for name, form in problem.masks.items()
        }
        self._most_decode_queries = planner.most_decode_queries(problem)
        self._choices: dict[int, Choice] = {}
        self.choice = self._choice_for(problem.queries)
        is_ragged = self.choice.program.spec.is_ragged
        self.job = None if is_ragged else self._dense_job(self.choice, self._shape)

    def run(
        self, inputs: Inputs, out: Array, lse: Array | None, stats: Array | None = None
    ) -> None:
        if self._is_empty:
            return
        q, k, v, mask, kv_lengths, q_offsets, extras, _, _, q_lengths = inputs
        tensors = (q.address, k.address, v.address, out.address, lse.address if lse else 0)
        job, owners = self.job, (inputs, out, lse)
        is_plain = mask is None and kv_lengths is None and q_offsets is None and extras is NO_EXTRAS
        if job and is_plain and stats is None:
            job.run(owners, *tensors, *ABSENT)
            return
        optional = OptionalArrays(self.problem, inputs, self._scans)
        optional.add("stats", stats)
        if job:
            job.run((owners, optional), *tensors, *optional.addresses)
        else:
            if q_lengths is not None:
                fill_padding(self.problem, inputs, out, lse, stats)
            for part in self._parts(sequences_of(self.problem, inputs)):
                choice = self._choice_for(max(each.queries for each in part))
                job = self._ragged_job(choice, self._shape, part, optional)
                job.run((owners, optional), *tensors, *optional.addresses)
        optional.raise_any_fault()

    def backward(self, inputs: Inputs, results: Results, gradients: Gradients) -> None:
        if self._is_empty:
            return
        problem = self.problem
        choice = planner.choose_backward(problem, self._tiles, self.target, results, gradients)
        shape = pack_shape(problem, {"out": results.out.form, "stats": results.stats.form})
        tail = pack_gradients(results, gradients)
        optional = OptionalArrays(problem, inputs, self._scans)
        optional.add("stats", results.stats)
        if not self.job:
            sequences = [each for each in sequences_of(problem, inputs) if each.queries]
            if not sequences:
                return
            job = self._ragged_job(choice, shape, sequences, optional, tail)
        else:
            job = self._dense_job(choice, shape, tail)
        tensors = (inputs.q.address, inputs.k.address, inputs.v.address, results.out.address, 0)
        job.run((inputs, results, gradients, optional), *tensors, *optional.addresses)
        optional.raise_any_fault()

    def explain(self, inputs: Inputs) -> Explanation:
        problem, choice, job = self.problem, self.choice, self.job
        assert not problem.ragged, "only dense calls are explained"
        if not job:  # The job of the longest queries stands for them all.
            parts = self._parts(sequences_of(problem, inputs))
            sizes = [(each.queries, each.length) for each in parts[0]] if parts else [(0, 0)]
            choice = self._choice_for(max(sizes)[0])
            work = divide(problem, choice, sizes).work
            job = Job(choice.program, self.target, work, arguments.PER_CALL, self._shape)
        spec = choice.program.spec
        tensors = {
            "q": problem.q,
            "k": problem.k,
            "v": problem.v,
            **problem.masks,
            "out": problem.out,
        }
        skip_queries = max(1, choice.skip_rows // max(problem.group, 1))
        return Explanation(
            backend="cpu",
            kernel=choice.kernel,
            target=str(self.target),
            threads=job.workers(),
            tiles=choice.tiles,
            vector_widths={name: form.vector_width(spec.lanes) for name, form in tensors.items()},
            skipped=hidden_share(problem, inputs, skip_queries, spec.block_kv),
            details=choice.details,
        )

    def _parts(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        """One for each job. Split prefill has its own, since it needs partials for every unit."""
        whole: list[Sequence] = []
        split: list[Sequence] = []
        decoded: list[Sequence] = []
        for each in sequences:
            if each.queries > self._most_decode_queries:
                splits = key_splits(self.problem, self.choice, each.queries, each.length)
                (split if splits > 1 else whole).append(each)
            elif each.queries:
                decoded.append(each)
        return [part for part in (whole, split, decoded) if part]

    def _choice_for(self, queries: int) -> Choice:
        if queries > self._most_decode_queries:  # All prefill shares one choice.
            queries = self.problem.queries
        if queries not in self._choices:
            self._choices[queries] = planner.choose(self.problem, queries, self._tiles, self.target)
        return self._choices[queries]

    def _dense_job(self, choice: Choice, shape: bytes, tail: bytes = b"") -> Job:
        problem = self.problem
        division = divide(problem, choice, [(problem.queries, problem.keys)], problem.batch)
        fixed = shape + division.fields + tail
        return Job(choice.program, self.target, division.work, arguments.PER_CALL, fixed)

    def _ragged_job(
        self,
        choice: Choice,
        shape: bytes,
        sequences: list[Sequence],
        optional: OptionalArrays,
        tail: bytes = b"",
    ) -> Job:
        division = divide(self.problem, choice, [(each.queries, each.length) for each in sequences])
        optional.add("sequences", sequence_table(sequences, division))
        fixed = shape + division.fields + tail
        return Job(choice.program, self.target, division.work, arguments.PER_CALL, fixed)
