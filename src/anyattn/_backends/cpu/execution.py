"""A validated problem on the CPU. It runs through the same native entry as a warm call."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from anyattn._backends.cpu import entry, planner
from anyattn._backends.cpu.abi import GRADIENTS
from anyattn._backends.cpu.jvp import TangentAccess
from anyattn._backends.cpu.kernels import Kernels, Structure, UncompiledKernels, kernels_for
from anyattn._backends.cpu.mma import FMA, Mma
from anyattn._backends.cpu.planner import Choice, Upstream
from anyattn._backends.cpu.table_gradients import allocate_windows, learned_tables
from anyattn._backends.protocol import (
    Explanation,
    Gradients,
    Residuals,
    Tangents,
    Tiles,
    TunedTiles,
)
from anyattn._core.arrays import Array
from anyattn._core.errors import InputError
from anyattn._jit.runtime.threads import get_num_threads
from anyattn._jit.target import Target
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.sequences import queries_of
from anyattn._problem.shapes import as_bhsd
from anyattn._problem.visibility import hidden_share


class CpuPlan:
    """Each sequence goes to the kernel that a call on it alone would use."""

    def __init__(
        self,
        problem: Problem,
        tiles: Tiles,
        target: Target,
        mma: Mma,
        tuned: tuple[TunedTiles, ...] = (),
    ) -> None:
        self.problem = problem
        spec = planner.spec_of(problem, target, mma)
        self.structure = Structure(spec, max(problem.group, 1), target, tiles, tuned)

    @cached_property
    def kernels(self) -> Kernels:
        return kernels_for(self.structure)

    def backward_kernels(self, residuals: Residuals, gradients: Gradients) -> Kernels:
        return kernels_for(self.structure._replace(upstream=Upstream.of(residuals, gradients)))

    def choice(self, queries: int) -> Choice:
        heads = self.problem.batch * self.problem.heads
        has_few_heads = heads < self.structure.fewest_heads(queries)
        return self.structure.choose(queries, has_few_heads=has_few_heads)

    def run(
        self, inputs: Arguments, out: Array, lse: Array | None, stats: Array | None = None
    ) -> None:
        placed = {"stats": stats._replace(form=as_bhsd(stats.form, "bhsd"))} if stats else {}
        _launch(self.kernels, inputs, out, lse, placed)

    def backward(self, inputs: Arguments, residuals: Residuals, gradients: Gradients) -> None:
        kernels = self.backward_kernels(residuals, gradients)
        arrays = residuals._asdict() | {f"grad_{n}": x for n, x in gradients._asdict().items()}
        placed = {name: arrays[name] for name in ("out", "stats", *GRADIENTS) if arrays[name]}
        forms = [array.form for array in (gradients.mask, gradients.bias) if array]
        shared = any(form.without_repeats().shape[:2] != form.shape[:2] for form in forms)
        fields, windows = {"units_share_gradients": int(shared)}, None
        if tables := learned_tables(gradients):
            most = {"b": 1, "h": self.structure.group, "q": kernels.most_unit_queries}
            spec, threads = self.structure.spec, get_num_threads()
            fields["windows"], windows = allocate_windows(spec, tables, most, threads)
        _launch(kernels, inputs, None, None, placed, (windows, tables), **fields)

    def jvp(
        self, inputs: Arguments, out: Array, lse: Array, stats: Array, tangents: Tangents
    ) -> bool:
        """Says whether the backward kernel will find the very scores that gave these stats."""
        access = TangentAccess(*(it and planner.access_of(it.form) for it in tangents[:3]))
        spec = replace(self.structure.spec, mma=FMA)
        placed = {f"grad_{name}": array for name, array in tangents._asdict().items() if array}
        placed["stats"] = stats._replace(form=as_bhsd(stats.form, "bhsd"))
        kernels = kernels_for(self.structure._replace(spec=spec, tangents=access))
        _launch(kernels, inputs, out, lse, placed)
        return self.structure.spec.mma is FMA

    def explain(self, inputs: Arguments) -> Explanation:
        """The kernel of the longest queries stands for them all."""
        problem = self.problem
        queries = int(queries_of(problem, inputs).max(initial=0))
        choice, tuned = self.choice(queries), self.structure.tuned_for(queries)
        spec = choice.program.spec
        tensors = {"q": problem.q, "k": problem.k, "v": problem.v, **problem.masks}
        tensors["out"] = problem.out
        details = dict(choice.details)
        if choice.kernel == "decode":
            size = choice.recipe.split_keys
            details["key splits"] = f"{max(1, -(-problem.keys // size))} of {size} keys"
        skip_queries = max(1, choice.skip_rows // self.structure.group)
        block = (1, 1) if problem.is_indexed else (skip_queries, spec.block_kv)
        return Explanation(
            backend="cpu",
            kernel=choice.kernel,
            target=str(self.structure.target),
            threads=max(self.scheduled(inputs)["workers"], 1),
            tiles=choice.tiles,
            vector_widths={name: form.vector_width(spec.lanes) for name, form in tensors.items()},
            skipped=hidden_share(problem, inputs, *block),
            details=details,
            record=tuned.record if tuned else None,
        )

    def scheduled(self, inputs: Arguments) -> entry.Frame:
        """A frame with the call's schedule in it, for reading. No kernel is compiled."""
        frame, kernels = entry.Frame(), UncompiledKernels(self.structure)
        frame.read_parsed(inputs)
        launch = (-get_num_threads(), None, None)
        frame.schedule(frame.launch(kernels.address, *launch), kernels, *launch)
        return frame


def _launch(
    kernels: Kernels,
    inputs: Arguments,
    out: Array | None,
    lse: Array | None,
    placed: dict[str, Array],
    kept: object = None,
    **fields: int,
) -> None:
    frame = entry.take_frame()
    structure, values = frame.read_parsed(inputs)
    assert type(structure) is bytes, "the native checks refused shapes that Python accepts"
    for name, array in placed.items():
        is_placed = frame.place(name, array)
        assert is_placed
    frame.update(**fields)
    launch = (get_num_threads(), out, lse)
    status = frame.launch(kernels.address, *launch)
    if status and not frame.finish(status, kernels, launch, (values, placed, kept), inputs.q.owner):
        raise InputError("a length, an offset, a page number or an index changed during the call")
    entry.give_back(frame)
    entry.raise_any_fault(inputs, values)
